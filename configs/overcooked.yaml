# Overcooked's cramped room, or with env.kwargs.layout another kitchen. Needs the extra jaxmarl.
env:
  id: jaxmarl/overcooked
  kwargs: {layout: cramped_room}
  reward: team
  shaping: {shaped_reward: 1}
  shaping_until: 0.7
steps: 1_000_000
critic: {input: local}  # each cook sees the whole kitchen
ppo: {entropy: 0.02}  # held to the end; with 0.01, the cooks often settle on a slower routine
