# Tic-tac-toe by self-play, with the general defaults. Needs pettingzoo[classic].
env:
  id: classic/tictactoe-v3
steps: 600_000
