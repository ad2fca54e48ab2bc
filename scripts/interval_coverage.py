"""Print how often a report's 95% intervals hold the truth, in studies with normal seeds.

The tasks' means lie evenly between -1 and 1, and seeds scatter around them with a standard
deviation of 1. A second method is worse by 1 on every task.
"""

from statistics import NormalDist

import numpy as np

from mappo.studies.statistics import Interval, improvement, over_tasks

STUDIES = 1000
SIZES = ((1, 3), (1, 10), (5, 3))  # tasks and seeds


def coverage(tasks: int, seeds: int, interval: Interval) -> np.ndarray:
    """Of the mean, the IQM and the probability of improvement."""
    centres = np.linspace(-1, 1, tasks)[:, None] if tasks > 1 else np.zeros((1, 1))
    ours, theirs = np.random.default_rng(0).normal(centres, 1, (2, STUDIES, tasks, seeds))
    truth = np.array([0, 0, NormalDist().cdf(0.5**0.5)])
    held = []
    for one, other in zip(ours, theirs - 1, strict=True):
        found, (_, chance) = over_tasks(one, interval), improvement(one, other, interval)
        low, high = np.array([found.mean_interval, found.iqm_interval, chance]).T
        held.append((low <= truth) & (truth <= high))
    return np.mean(held, 0)


if __name__ == "__main__":
    print("| Tasks | Seeds | `--interval` | Mean | IQM | Probability |\n|---|---|---|---|---|---|")
    kinds: tuple[Interval, ...] = ("t", "bootstrap")
    for tasks, seeds in SIZES:
        for kind in kinds:
            shares = " | ".join(f"{x:.0%}" for x in coverage(tasks, seeds, kind))
            print(f"| {tasks} | {seeds} | `{kind}` | {shares} |")
