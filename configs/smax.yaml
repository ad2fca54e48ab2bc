# SMAX's battle 2s3z, or with env.id=smax/MAP any other. Needs the extra jaxmarl.
# The harder maps take steps=2e6 or more.
env:
  id: smax/2s3z
steps: 500_000
rollout: {envs: 256, length: 16}
model: {layer_norm: false}
critic: {own_observation: false}
ppo:
  lr: 6e-3
  gamma: 0.99
  gae_lambda: 0.7
  epochs: 2
  minibatches: 2
  weight_decay: 0.3  # without it, the team rarely finds a better tactic once it has one
  entropy: 0.05  # with less, the team settles on shooting without ever stepping back
  entropy_final: 0.005
