"""What a run leaves behind and shows: its folder, checkpoints, metrics and progress."""

FORMAT = 3  # of checkpoints, policies and run.json
