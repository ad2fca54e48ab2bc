# Level-based foraging on 8 x 8: sparse rewards that need cooperation. Needs lbforaging.
env:
  id: lbforaging:Foraging-8x8-2p-2f-v3
  reward: team
  max_steps: 50 # the package reports this limit as a termination
steps: 500_000
rollout: {envs: 64, length: 50}
# Knowing its last move keeps a greedy agent from repeating one that does nothing.
model: {agent_id: false, hidden: [128, 128], previous_action: true}
ppo: {lr_kl: null, lr: 5e-3, gamma: 0.9, gae_lambda: 0.8, entropy: 0.02, entropy_final: 0}
