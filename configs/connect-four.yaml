# Connect Four against a league of its earlier versions. Needs the extra open-spiel.
env:
  id: open_spiel/connect_four
  kwargs: {egocentric_obs_tensor: true}
steps: 2_000_000
rollout: {envs: 256, length: 16}
model: {hidden: [256, 128], layer_norm: false, normalize_observations: false, agent_id: false}
critic: {input: local}
ppo:
  gamma: 0.85  # so that a win now is clearly better than a win later
  gae_lambda: 0.4
  epochs: 2
  minibatches: 2
  lr: 1e-2
  lr_kl: null
  entropy: 0.25  # high, so that self-play keeps meeting unusual positions
  entropy_final: 0.1
  magnet: 0
league: {past: 0.5}
eval: {sample: false}  # both players see the whole board, so the best play needs no chance
