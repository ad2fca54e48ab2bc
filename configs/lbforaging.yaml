# Level-based foraging on 8 x 8: sparse rewards that need cooperation. Needs lbforaging.
env:
  id: lbforaging:Foraging-8x8-2p-2f-v3
  reward: team
  max_steps: 50 # the package reports this limit as a termination
steps: 500_000
