# simple_spread with a GRU in actor and critic: a starting point for tasks that need memory.
# This task needs only the last few steps. For a longer memory, leave out memory_span.
env:
  id: mappo/spread
steps: 3_000_000
rollout: {envs: 256, length: 25}
model: {agent_id: false, hidden: [64, 64], layer_norm: false, memory: gru, memory_span: 1, chunk: 5}
critic: {own_observation: true}
ppo:
  lr: 4e-3
  lr_kl: null
  gamma: 0.9
  epochs: 2
  entropy: 0.03
