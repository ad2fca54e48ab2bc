"""JaxMARL's environments as a `BatchedEnv`. JAX steps them, and the trainer stays in PyTorch.

`games` hides how the environments differ. `episode` plays one of them, in pure functions.
`compiled` compiles those for many, and `batch` keeps their episodes going. Only `loading` can be
imported without JAX.
"""
