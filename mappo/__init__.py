"""Multi-agent PPO in pure PyTorch."""
