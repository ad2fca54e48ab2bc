# Leduc poker, or with env.id any other of OpenSpiel's games of hidden information.
# Needs the extra open-spiel. The best policy is a mixed one, so always sample from it.
# It is made for long runs. For a million steps or so, give only env.id and steps.
env:
  id: open_spiel/leduc_poker
steps: 24_000_000
rollout: {envs: 1024, length: 8}
model: {layer_norm: false, normalize_observations: false}
ppo:
  gamma: 1.0
  gae_lambda: 0.2
  epochs: 1
  minibatches: 1
  lr: 5e-3
  critic_lr: 1e-2
  lr_schedule: cosine
  lr_final: 0.005
  lr_kl: null
  weight_decay: 0.3  # a best response steers into rare states, where noise in the weights decides
  entropy: 0.12
  entropy_final: 0.06  # with less, Leduc forgets the lines that it no longer plays
  magnet: 0.7
  magnet_every: 100
eval: {sample: true}
