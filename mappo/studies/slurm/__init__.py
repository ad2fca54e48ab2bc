"""`mappo sweep --slurm`. submitit submits and requeues the jobs, and SLURM schedules them.

`settings` reads the keys, `arrays` submits jobs and finds them again, and `watch` follows them to
their end. `task` is what runs on a node.
"""
