# navigation in seconds: nested observations and continuous actions, for any number of agents.
env:
  id: mappo/navigation
steps: 200_000
rollout: {envs: 128, length: 25}
model: {agent_id: false}  # so that it fits a team of any size
