# VMAS navigation: four agents with lidar reach their goals, on the training device. Needs vmas.
env:
  id: vmas/navigation
  max_steps: 100
steps: 500_000
