# speaker_listener in seconds: two unlike agents learn a language of three words.
env:
  id: mappo/speaker_listener
steps: 600_000
rollout: {envs: 256, length: 25}
ppo: {lr_kl: null, lr: 4e-3, gamma: 0.9, gae_lambda: 0.8, epochs: 2, minibatches: 8, entropy: 0.02}
