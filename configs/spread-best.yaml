# simple_spread, tuned for the highest return within minutes on two cores.
env:
  id: mappo/spread
steps: 10_000_000
rollout: {envs: 1024, length: 25}
model: {agent_id: false, layer_norm: false}
ppo:
  lr_kl: null
  lr: 5e-3
  gamma: 0.95
  epochs: 2
  entropy: 0.03
  entropy_final: 0.005
