# tag, quickly: chasers and prey train against each other.
env:
  id: mappo/tag
steps: 1_000_000
