# navigation in seconds: nested observations and continuous actions, for any number of agents.
env:
  id: mappo/navigation
steps: 200_000
rollout: {envs: 128, length: 25}
model: {agent_id: false}
ppo: {gamma: 0.9, gae_lambda: 0.8, entropy: 0}
