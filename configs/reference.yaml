# reference, quickly: two agents move and speak at once.
env:
  id: mappo/reference
steps: 1_500_000
