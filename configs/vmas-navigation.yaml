# VMAS navigation: four agents with lidar reach their goals, on the training device. Needs vmas.
env:
  id: vmas/navigation
  max_steps: 100
steps: 500_000
rollout: {envs: 256, length: 25}
model: {agent_id: false}
ppo: {gamma: 0.95, gae_lambda: 0.8, entropy: 0}
