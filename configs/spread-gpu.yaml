# simple_spread with 65,536 environments, sized for one large GPU. It has not been run on one.
env:
  id: mappo/spread
steps: 300_000_000
rollout: {envs: 65536, length: 25}
model: {agent_id: false}
ppo:
  lr_kl: null
  lr: 8e-3
  gamma: 0.95
  gae_lambda: 0.8
  epochs: 2
  minibatches: 8
  entropy: 0.03
  entropy_final: 0.005
