"""From a run's curve to one number, and from the numbers of several seeds to an estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil

import numpy as np

WINDOW_PERCENT = 5  # of a run's logged values
RESAMPLES = 10_000


@dataclass(frozen=True)
class Estimate:
    """Over seeds. One seed gives no intervals."""

    seeds: int
    mean: float
    mean_interval: tuple[float, float] | None
    iqm: float
    iqm_interval: tuple[float, float] | None


def final_and_best(values: np.ndarray) -> tuple[float, float]:
    """The last and the highest mean of a window that slides over the values."""
    means = moving_mean(values, ceil(len(values) * WINDOW_PERCENT / 100))
    return float(means[-1]), float(means.max())


def moving_mean(values: np.ndarray, width: int) -> np.ndarray:
    """Of whole windows only."""
    return np.lib.stride_tricks.sliding_window_view(values, width).mean(-1)


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without its lowest and its highest quarter, rounded down."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def estimate(values: Sequence[float]) -> Estimate | None:
    if not values:
        return None
    seeds = np.sort(np.array(values, float))  # so that their order cannot move an interval
    mean, iqm = float(seeds.mean()), float(interquartile_mean(seeds))
    if len(seeds) == 1:
        return Estimate(1, mean, None, iqm, None)
    resampled = seeds[_draws(len(seeds))]
    means, iqms = resampled.mean(-1), interquartile_mean(resampled)
    return Estimate(len(seeds), mean, _interval(means), iqm, _interval(iqms))


def band(curves: np.ndarray) -> np.ndarray:
    """`[2, points]`: the interval of the mean at each point of `[seeds, points]`."""
    seeds = len(curves)
    counts = np.stack([(_draws(seeds) == seed).sum(1) for seed in range(seeds)])
    return np.percentile(curves.T @ counts / seeds, [2.5, 97.5], axis=1)


def _interval(statistics: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(statistics, [2.5, 97.5])
    return float(low), float(high)


@cache
def _draws(seeds: int) -> np.ndarray:
    """`[RESAMPLES, seeds]` indices, from the one numpy stream that is promised never to change."""
    return np.random.RandomState(0).randint(seeds, size=(RESAMPLES, seeds))
