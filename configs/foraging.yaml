# Level-based foraging with short sight, where every food needs both players.
env:
  id: mappo/foraging
  kwargs: {task: 2s-8x8-2p-2f-coop}
steps: 1_500_000
