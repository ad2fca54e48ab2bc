"""The 95% interval of a mean over episodes, and which episodes count as separate draws in it."""

from math import hypot, sqrt
from statistics import NormalDist

import numpy as np

from mappo.inference.student import student_t

Ends = tuple[float, float]
BY_CHANCE = 0.001  # how often independent copies may be taken for ones that share their luck


def mean_interval(draws: np.ndarray) -> Ends | None:
    """Student's interval, made longer on the side of a long tail.

    A sample that is short of rare successes also has too little variance. So, as in Wilson's
    interval for a share, the variance is taken to move with the mean, at the rate that the skew
    gives. A single draw has no interval.
    """
    count, mean, z = len(draws), float(draws.mean()), NormalDist().inv_cdf(0.975)
    if count == 1:
        return None
    if np.ptp(draws) <= 1e-12 * abs(mean):
        # Only for a loss, a draw or a win is it known how far off an outcome that never came is.
        unseen = z**2 / (count + z**2) if mean in (-1, 0, 1) else 0
        return mean + unseen * (-1 - mean), mean + unseen * (1 - mean)
    deviations = draws - mean
    error = float(draws.std(ddof=1)) / sqrt(count)
    shift = float((deviations**3).sum() / (deviations**2).sum()) * z**2 / (2 * count)
    plain, skewed = student_t(count - 1) * error, hypot(shift, z * error)
    return mean + min(-plain, shift - skewed), mean + max(plain, shift + skewed)


def share_luck(starts: np.ndarray, returns: np.ndarray, copies: int) -> bool:
    """Whether the copies of an environment draw the same random numbers.

    Each `copies` episodes in a row are a *round*, with one episode of each copy. `returns` is
    `[episodes, groups]`, and `starts` tells first observations apart, for one round more.

    Such copies begin the first round alike. So do those of a game with a fixed start, but there the
    later rounds begin in the same way, and pay the same on average.
    """
    first, later = starts[:copies], starts[copies:]
    if copies == 1 or (first != first[0]).any():
        return False
    usual = ((later == first[0]).sum() + 1) / (len(later) + 1)
    if usual ** (copies - 1) < BY_CHANCE:
        return True
    rounds = np.arange(len(returns)) // copies
    return any(_chance_of_gaps(x, rounds) < BY_CHANCE / returns.shape[1] for x in returns.T)


def round_means(values: np.ndarray, rounds: np.ndarray) -> np.ndarray:
    """The mean of the values of each round that has any."""
    counts = np.bincount(rounds)
    return np.bincount(rounds, values)[counts > 0] / counts[counts > 0]


def _chance_of_gaps(values: np.ndarray, rounds: np.ndarray) -> float:
    """That independent episodes set the rounds' means this far apart: an analysis of variance."""
    means = round_means(values, rounds)
    among, within = len(means) - 1, len(values) - len(means)  # degrees of freedom
    if np.ptp(means) <= 1e-9 * np.abs(values).max():
        return 1.0
    signal = (((means[rounds] - values.mean()) ** 2).sum() / among) ** (1 / 3)
    noise = (((values - means[rounds]) ** 2).sum() / within) ** (1 / 3)
    a, b = 2 / (9 * among), 2 / (9 * within)  # Paulson's normal approximation of F
    return NormalDist().cdf(
        ((1 - a) * noise - (1 - b) * signal) / sqrt(b * signal**2 + a * noise**2)
    )
