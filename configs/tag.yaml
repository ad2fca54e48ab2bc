# tag, quickly: chasers and prey train against each other.
env:
  id: mappo/tag
steps: 1_000_000
rollout: {envs: 256, length: 25}
model: {agent_id: false}
ppo: {lr_kl: null, lr: 4e-3, gamma: 0.95, gae_lambda: 0.8, epochs: 2, minibatches: 8, entropy: 0.02}
