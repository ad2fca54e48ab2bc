# Leduc poker, or with env.id any other of OpenSpiel's games of hidden information.
# Needs the extra open-spiel. The best policy is a mixed one, so always sample from it.
env:
  id: open_spiel/leduc_poker
steps: 1_000_000
rollout: {envs: 256, length: 8}
model: {hidden: [64, 64], layer_norm: false, normalize_observations: false}
ppo:
  gamma: 1.0
  gae_lambda: 0.9
  epochs: 1
  minibatches: 1
  lr: 5e-3
  critic_lr: 1e-2
  lr_final: 0.05
  lr_kl: null
  entropy: 0.2
  magnet: 1.5
  magnet_every: 30
eval: {sample: true}
