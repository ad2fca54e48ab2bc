# simple_spread with a GRU in actor and critic: a starting point for tasks that need memory.
# This task needs only the last few steps. For a longer memory, leave out memory_span.
env:
  id: mappo/spread
steps: 3_000_000
rollout: {envs: 256, length: 25}
model: {agent_id: false, hidden: [64, 64], memory: gru, memory_span: 1, chunk: 5}
critic: {own_observation: true}
ppo:
  lr: 4e-3
  lr_kl: null
  gamma: 0.9
  gae_lambda: 0.8
  epochs: 2
  minibatches: 8
  entropy: 0.03
