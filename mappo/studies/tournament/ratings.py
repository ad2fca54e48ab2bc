"""Ratings on the Elo scale, from one Bradley-Terry fit over all games, with their errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import log

import numpy as np

from mappo.algorithm.sides import placements, score

ELO = 400 / log(10)  # points for a factor of e in the odds


@dataclass(frozen=True)
class Comparison:
    """The margins `[episodes]` of two entrants in the same places, such as on each side."""

    margins: Sequence[tuple[np.ndarray, np.ndarray]]  # the first entrant's, and the second's
    games: int  # that they come from
    winners: bool = True  # whether the game has any, as `has_winners` tells

    def score(self) -> float:
        """The first entrant's."""
        return float(np.mean([score(mine, theirs, self.winners) for mine, theirs in self.margins]))

    def influence(self) -> np.ndarray:
        """`[episodes]`, whose mean varies from one tournament to the next as the score does.

        Without winners, this is the method of DeLong et al. (1988) for the area under a ROC curve.
        """
        placed = partial(placements, winners=self.winners)
        each = [placed(a, b) - placed(b, a) for a, b in self.margins]
        return np.mean(each, 0) - np.mean(each)


@dataclass(frozen=True)
class Fit:
    ratings: np.ndarray  # [entrants]
    errors: np.ndarray  # [entrants] standard errors
    linked: np.ndarray  # [entrants, entrants] by a chain of comparisons; such ratings average 0


def fit(entrants: int, comparisons: Mapping[tuple[int, int], Comparison]) -> Fit:
    """The likeliest ratings, if `i` scores `1 / (1 + 10 ** ((r[j] - r[i]) / 400))` against `j`.

    Each entrant gets one drawn game more, spread over the others. That keeps the rating of one
    who never loses finite.
    """
    wins = np.zeros((entrants, entrants))
    for (i, j), each in comparisons.items():
        wins[i, j] = each.games * each.score()
        wins[j, i] = each.games - wins[i, j]
    met = wins + wins.T > 0
    prior = met / (2 * max(1, entrants - 1))
    wins += prior
    linked = np.linalg.matrix_power(met | np.eye(entrants, dtype=bool), entrants)
    centre = linked / linked.sum(1)  # only differences are known, so this pins the mean

    strength = np.zeros(entrants)  # in log odds
    for _ in range(1000):  # Newton's method, which needs about ten
        expected = 1 / (1 + np.exp(strength - strength[:, None]))
        gradient = (wins * expected.T - wins.T * expected).sum(1)
        curvature = _laplacian((wins + wins.T) * expected * expected.T)
        inverse = np.linalg.inv(curvature + centre) - centre
        step = inverse @ gradient
        strength += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break

    # The gradient's variance: that of the games, and of the drawn ones as if they were counts.
    noise = _games_variance(entrants, comparisons) + _laplacian(
        prior * (expected**2 + expected.T**2)
    )
    variance = np.diag(inverse @ noise @ inverse).clip(min=0)
    return Fit(ELO * strength, ELO * np.sqrt(variance), linked)


def _games_variance(entrants: int, comparisons: Mapping[tuple[int, int], Comparison]) -> np.ndarray:
    """Of the entrants' wins. Episodes of one number share their seed, so they count as one draw."""
    influence = {pair: each.games * each.influence() for pair, each in comparisons.items()}
    episodes = max(map(len, influence.values()), default=1)
    total = np.zeros((entrants, episodes))
    for (i, j), each in influence.items():
        total[i] += each
        total[j] -= each
    return total @ total.T / (episodes * max(1, episodes - 1))


def _laplacian(weights: np.ndarray) -> np.ndarray:
    return np.diag(weights.sum(1)) - weights
