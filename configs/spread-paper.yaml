# simple_spread with the recipe of the MAPPO paper (Yu et al. 2022), feed-forward.
env:
  id: mappo/spread
  reward: team
steps: 3_000_000
rollout: {envs: 128, length: 25}
model:
  hidden: [64, 64]
  activation: tanh
  layer_norm: true
  input_norm: true
  normalize_observations: false
  agent_id: false
  action_range: null
  chunk: 10 # for model.memory=gru, the paper's recurrent variant
  memory_span: 1
critic: {input: observations}
ppo:
  lr_kl: null
  optimizer: adam
  lr: 7e-4
  critic_share: 1
  lr_schedule: constant
  gamma: 0.99
  gae_lambda: 0.95
  epochs: 10
  minibatches: 1
  clip: 0.2
  entropy: 0.01
  entropy_max_std: null
  bounds_penalty: 0
  magnet: 0
  value_clip: 0.2
  huber_delta: 10
  balance_rewards: false
  max_grad_norm: 10
