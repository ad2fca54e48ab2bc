# RLlib's own PPO defaults, for any env.id: the starting point if you come from there.
# From Ray 2.61. docs/rllib.md lists what still differs.
env:
  id: mappo/spread
rollout: {envs: 2, length: 2000} # two runners of one environment each, for a batch of 4,000
model:
  hidden: [256, 256]
  activation: tanh
  layer_norm: false
  orthogonal: false
  head_gain: 0.577 # 1 / sqrt(3), the scale of torch's own first weights
  log_std: 0
  action_range: null
  normalize_observations: false
  agent_id: false
  memory_size: 256 # this and chunk are for model.memory=lstm
  chunk: 20
critic: {input: local}
ppo:
  optimizer: adam
  adam_eps: 1e-8
  lr: 5e-5
  critic_share: 1
  lr_schedule: constant
  lr_kl: null
  gamma: 0.99
  gae_lambda: 1
  epochs: 30
  minibatches: 32 # of 125 steps, where RLlib's have 128 rows
  clip: 0.3
  entropy: 0
  entropy_max_std: null
  bounds_penalty: 0
  magnet: 0
  kl_penalty: 0.2
  kl_penalty_target: 0.01
  huber_delta: null
  normalize_values: false
  max_grad_norm: null
