# Level-based foraging on 8 x 8: sparse rewards that need cooperation. Needs lbforaging.
env:
  id: lbforaging:Foraging-8x8-2p-2f-v3
  reward: team
  max_steps: 50 # the package reports this limit as a termination
steps: 1_500_000
rollout: {envs: 64, length: 50}
model: {agent_id: false, hidden: [128, 128]}
ppo: {optimizer: muon, lr: 3e-3, gamma: 0.95, gae_lambda: 0.8, entropy: 0.02, entropy_final: 0.001}
