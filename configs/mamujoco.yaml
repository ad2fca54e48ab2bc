# MaMuJoCo's HalfCheetah 2x3, or with env.id=mamujoco/NAME another robot. Needs the extra mamujoco.
# It is made for long runs. For a million steps or fewer, give only env.id and steps.
env:
  id: mamujoco/HalfCheetah-2x3
steps: 5_000_000
rollout: {envs: 32, length: 256}
model: {hidden: [256, 256], log_std: -1.2}  # with much more noise, Ant learns to stand still
critic: {own_observation: false}  # the state has it all
ppo:
  lr: 4e-3
  lr_kl: 0.05
  weight_decay: 0.3
  gamma: 0.99
  gae_lambda: 0.9
  epochs: 3
  minibatches: 4
  entropy: 0.005
  entropy_final: 0.0
