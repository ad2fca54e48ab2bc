"""What a run leaves behind and shows: its folder, checkpoints, metrics and progress."""

FORMAT = 4  # of checkpoints, policies and run.json
