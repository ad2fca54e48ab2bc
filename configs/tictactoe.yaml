# Tic-tac-toe by self-play, with the general defaults. Needs pettingzoo[classic].
env:
  id: classic/tictactoe-v3
steps: 100_000
eval: {sample: false}  # both players see the whole board, so the best play needs no chance
