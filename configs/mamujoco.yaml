# MaMuJoCo's HalfCheetah 2x3, or with env.id=mamujoco/NAME another robot. Needs the extra mamujoco.
env:
  id: mamujoco/HalfCheetah-2x3
steps: 1_000_000
