# simple_spread with a GRU in actor and critic: a starting point for tasks that need memory.
env:
  id: mappo/spread
steps: 1_800_000
rollout: {envs: 512, length: 25}
model: {agent_id: false, memory: gru, chunk: 5}
ppo:
  lr_kl: null
  lr: 6e-3
  gamma: 0.9
  gae_lambda: 0.8
  epochs: 2
  minibatches: 8
  entropy: 0.03
