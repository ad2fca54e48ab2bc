# simple_spread, tuned for the highest return within minutes on two cores.
env:
  id: mappo/spread
steps: 10_000_000
rollout: {envs: 1024, length: 25}
model: {agent_id: false, hidden: [128, 128]}
ppo:
  lr_kl: null
  lr: 5e-3
  gamma: 0.95
  gae_lambda: 0.8
  epochs: 2
  minibatches: 8
  entropy: 0.03
  entropy_final: 0.005
