"""Many runs at once: sweeps that make them, and reports that compare them.

A sweep is laid out by `sweep`, checked by `preflight`, and run by `scheduler` on this machine or by
`slurm` on a cluster. Either starts a `child` for each run. A report finds `runs` with `search`,
joins their seeds in `experiments`, applies the user's `selection`, and shows them as `tables`,
`curves` and an `aggregate` over tasks, without torch. `notes` words what it left out or merged, and
`rules` where numbers were made in different ways. `tournament` plays runs against each other.
"""
