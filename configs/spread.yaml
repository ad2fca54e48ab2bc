# simple_spread with three agents, tuned for wall-clock time on two cores.
env:
  id: mappo/spread
steps: 2_200_000
rollout: {envs: 512, length: 25}
model: {agent_id: false}
ppo:
  lr_kl: null
  lr: 8e-3
  gamma: 0.9
  gae_lambda: 0.8
  epochs: 2
  minibatches: 8
  entropy: 0.03
