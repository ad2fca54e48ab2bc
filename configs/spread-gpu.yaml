# simple_spread with 65,536 environments, sized for one large GPU. It has not been run on one.
env:
  id: mappo/spread
steps: 300_000_000
rollout: {envs: 65536, length: 25}
model: {agent_id: false, hidden: [64, 64], layer_norm: false}
ppo:
  lr_kl: null
  gamma: 0.95
  epochs: 2
  entropy: 0.03
  entropy_final: 0.005
