"""What `mappo inspect` finds out about a config and its environment."""
