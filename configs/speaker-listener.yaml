# speaker_listener in seconds: two unlike agents learn a language of three words.
env:
  id: mappo/speaker_listener
steps: 600_000
rollout: {envs: 256, length: 25}
