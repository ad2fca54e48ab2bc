"""What the probe of an environment shows: its spec, its kind of game, and what looks wrong."""
