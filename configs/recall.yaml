# recall in seconds: a task that only a model with memory can solve.
env:
  id: mappo/recall
steps: 100_000
rollout: {envs: 128, length: 20}
model: {memory: gru}
