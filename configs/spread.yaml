# simple_spread with three agents, tuned for wall-clock time on two cores.
env:
  id: mappo/spread
steps: 2_200_000
rollout: {envs: 512, length: 25}
model: {agent_id: false, hidden: [64, 64], layer_norm: false}
ppo:
  lr_kl: null
  gamma: 0.9
  epochs: 2
  entropy: 0.03
