# reference, quickly: two agents move and speak at once.
env:
  id: mappo/reference
steps: 1_500_000
rollout: {envs: 256, length: 25}
model: {agent_id: false}
ppo: {lr_kl: null, lr: 4e-3, gamma: 0.9, gae_lambda: 0.8, epochs: 2, minibatches: 8, entropy: 0.03}
