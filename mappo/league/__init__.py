"""Play against earlier versions: the pool of snapshots, matchmaking and the standings."""
