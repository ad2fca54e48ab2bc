"""Print how often each of a report's 95% intervals holds the truth, in simulated studies.

Each cell has three shares, for 3, 5 and 10 seeds. With 2,000 studies, the standard error of each
is about 0.5 points. `--interval bootstrap` tries the other kind of interval, and takes much longer.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from math import ceil

import numpy as np

from mappo.studies import statistics
from mappo.studies.series import WINDOW_PERCENT, Series, moving_mean
from mappo.studies.statistics import Ends, Interval

SEEDS = (3, 5, 10)
ENDLESS = 200_000  # seeds, which give the truth
UPDATES, EPISODES, AVERAGED = 200, 25, 100  # of a run; that end in an update; in a logged mean
RUNS = 3000  # that are simulated for each curve, and from which the studies draw theirs

Task = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]  # draws the results of seeds


def normal(mean: float, spread: float) -> Task:
    return lambda stream, shape: stream.normal(mean, spread, shape)


def skewed(stream: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return 1 - stream.exponential(0.15, shape)


def solved_or_not(stream: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return stream.normal(np.where(stream.random(shape) < 0.8, 0.9, 0.1), 0.02)


TASKS: dict[str, list[Task]] = {
    "One task": [normal(0.5, 0.15)],
    "Five tasks": [normal(x, 0.15) for x in np.linspace(0.35, 0.65, 5)],
    "One noisy, one solved": [normal(0.5, 0.15), normal(0.95, 0.005)],
    "One noisy, two solved": [normal(0.5, 0.15), normal(0.95, 0.005), normal(1, 0.005)],
    "Three far apart": [normal(x, 0.01) for x in (0, 0.2, 0.9)],
    "One task, skewed": [skewed],
    "One task, a fifth fail": [solved_or_not],
}
_TIME = np.arange(1, UPDATES + 1) / UPDATES
_PLATEAU = np.where(_TIME <= 0.7, np.minimum(0.8, 2 * _TIME), 0.1)
_PEAK = np.where(_TIME <= 0.6, 0.8 * _TIME / 0.6, 0.1)
_DIP = np.where(_TIME <= 0.7, 0.8, 0.72)
# The chance to win at each update, and by what share the seeds scatter around it.
CURVES: dict[str, tuple[np.ndarray, float]] = {
    "Flat at 0.05, equal seeds": (np.full(UPDATES, 0.05), 0),
    "Rising": (0.8 * (1 - np.exp(-5 * _TIME)), 0.08),
    "Plateau, then collapse": (_PLATEAU, 0.08),
    "Plateau, then collapse, equal seeds": (_PLATEAU, 0),
    "Sharp peak": (_PEAK, 0.08),
    "Sharp peak, equal seeds": (_PEAK, 0),
    "Slight fall": (_DIP, 0.08),
    "Slight fall, equal seeds": (_DIP, 0),
}


def across_tasks(tasks: Sequence[Task], seeds: int, studies: int, interval: Interval) -> np.ndarray:
    """The coverage of the mean, the IQM, the gap, and the probability against a worse method."""
    stream = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return np.stack([task(stream, shape) for task in tasks], -2)

    endless = draw(ENDLESS)
    lead = endless.std(1, keepdims=True)  # of our method over the other
    truth = [endless.mean(), float(statistics.interquartile_mean(endless.ravel()))]
    truth += [(1 - endless).clip(0).mean(), (endless > draw(ENDLESS) - lead).mean()]
    held = []
    for ours, theirs in zip(draw(studies, seeds), draw(studies, seeds) - lead, strict=True):
        found = statistics.over_tasks(ours, interval)
        _, gap = statistics.optimality_gap(ours, interval)
        _, chance = statistics.improvement(ours, theirs, interval)
        held.append(_holds([found.mean_interval, found.iqm_interval, gap, chance], truth))
    return np.mean(held, 0)


def measured_runs(chances: np.ndarray, scatter: float) -> tuple[np.ndarray, list[float]]:
    """`[RUNS, 5]` of final, best, its bound, a score and a point of the curve; and the truth."""
    stream, rows = np.random.default_rng(0), AVERAGED // EPISODES
    scales = stream.normal(1, scatter, (RUNS, 1))
    scaled = (chances * scales / scales.mean()).clip(0, 1)
    ones = np.ones(UPDATES)
    logged = moving_mean(stream.binomial(EPISODES, scaled) / EPISODES, ones, rows)
    steps = np.arange(rows, UPDATES + 1)
    new, averaged = np.where(steps > rows, EPISODES, AVERAGED), np.full(len(steps), AVERAGED)
    runs = [Series(steps, steps, x, new, averaged, sampled=np.ones(len(steps))) for x in logged]
    scores = stream.binomial(100, scaled[:, -1]) / 100
    middle = UPDATES // 2
    found = np.c_[
        [(x.final(), x.best(), x.extreme()) for x in runs], scores, logged[:, middle - rows]
    ]
    windows = moving_mean(chances, ones, ceil(UPDATES * WINDOW_PERCENT / 100))
    truth = [windows[-1], windows.max(), chances[-1], chances[middle - rows : middle].mean()]
    return found, truth


def of_runs(
    runs: np.ndarray, truth: list[float], seeds: int, studies: int, interval: Interval
) -> np.ndarray:
    """The coverage of final, best, the score and the band."""
    held = []
    for study in np.random.default_rng(0).choice(runs, (studies, seeds)):
        final, best, extreme, score, _ = study.T.tolist()
        found = [
            statistics.estimate(final, interval),
            statistics.bounded_estimate(best, extreme, interval),
            statistics.estimate(score, interval),
        ]
        ends = [x.mean_interval if x else None for x in found]
        low, high = statistics.band(study[:, -1:], interval)[:, 0]
        held.append(_holds([*ends, (low, high)], truth))
    return np.mean(held, 0)


def _holds(intervals: Iterable[Ends | None], truth: Iterable[float]) -> list[bool]:
    pairs = zip(intervals, truth, strict=True)
    return [ends is not None and ends[0] <= x <= ends[1] for ends, x in pairs]


def _print_heading(*names: str) -> None:
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")


def _print_row(name: str, by_seeds: Sequence[np.ndarray]) -> None:
    cells = (", ".join(f"{100 * x:.0f}" for x in column) for column in np.array(by_seeds).T)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interval", choices=("t", "bootstrap"), default="t")
    parser.add_argument("--studies", type=int, default=2000)
    flags = parser.parse_args()
    _print_heading("Curve", "final", "best", "Score", "Band")
    for name, curve in CURVES.items():
        runs, truth = measured_runs(*curve)
        _print_row(name, [of_runs(runs, truth, n, flags.studies, flags.interval) for n in SEEDS])
    print()
    _print_heading("Tasks", "Mean", "IQM", "Optimality gap", "Probability")
    for name, tasks in TASKS.items():
        _print_row(name, [across_tasks(tasks, n, flags.studies, flags.interval) for n in SEEDS])


if __name__ == "__main__":
    main()
