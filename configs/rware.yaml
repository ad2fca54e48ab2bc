# The warehouse tiny-4ag: sparse rewards and episodes of 500 steps.
env:
  id: mappo/warehouse
  kwargs: {task: tiny-4ag}
steps: 6_000_000
rollout: {envs: 256, length: 64}
# Half the work per step of the general defaults, for nearly their score.
model: {agent_id: false, layer_norm: false}
ppo: {lr_kl: null, lr: 4e-3, epochs: 1, entropy: 0.01}
