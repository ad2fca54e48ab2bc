"""Every kind of environment, brought to the batched protocol of `mappo.spec`.

`source.open_source` picks one of the `sources/`, which probes the environment once (`probe`,
`checks/`), declares what is true of it, and opens it at any size.

A Python environment is wrapped in a game (`apis/`), which speaks its API, and that in a
`ConfiguredGame`, which applies the `env.*` keys. A `GameRunner` writes one game into its row of the
shared arrays, a `Shard` steps several runners, here or in a worker, a `Supervisor` replaces those
that crash, and `PythonEnvs` shows the arrays as tensors (`vector/`). Libraries that step a batch by
themselves are in `batched/`. The other files are what all of these share.

Workers start much faster without torch, so nothing that a worker needs imports it.
"""
