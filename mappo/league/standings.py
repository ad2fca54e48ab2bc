"""The learner's latest results against each member of the pool, and the ratings that they give."""

from math import log

import numpy as np
import torch
from torch import Tensor

from mappo.algorithm.sides import has_winners, margins, placements

KEPT = 256  # games for each member and each side that it plays
PRIOR_GAMES = 4.0  # that are taken to have gone as the ratings expect
ELO = 400 / log(10)  # points for a factor of e in the odds


class Standings:
    """Every rank holds the same. The first `snapshots` members are snapshots, and have ratings."""

    def __init__(
        self, snapshots: int, members: int, turns: int, sides: int, half_life: float
    ) -> None:
        """In the rating, a game counts half after `half_life` steps."""
        self._snapshots, self._turns, self.half_life = snapshots, turns, half_life
        self.rating = np.zeros(())  # the learner's
        self.ratings = np.zeros(snapshots)  # each one's is the learner's when it was taken
        self.returns = np.zeros((members, turns, KEPT, sides), np.float32)  # newest first
        self.ended = np.zeros((members, turns, KEPT), np.int64)  # the step of each of those games
        self.kept = np.zeros((members, turns), np.int64)  # how many are filled
        self.scores = np.full(members, 0.5)  # the learner's, as `sides.score` defines them
        self.recent_scores = np.full(members, 0.5)  # the same, with older games counting for less

    @property
    def games(self) -> np.ndarray:
        """Behind each member's score, which needs as many on every side."""
        return self.kept.min(1) * self._turns

    def enter(self, member: int) -> None:
        """A snapshot of the learner takes this place."""
        self.ratings[member], self.scores[member], self.kept[member] = self.rating, 0.5, 0

    def add(self, member: int, side: np.ndarray, returns: np.ndarray, steps: int) -> None:
        """Games, by the side that the member played and the `[games, sides]` returns."""
        for turn in range(self._turns):
            new = returns[side == turn][::-1]
            _push(self.returns[member, turn], new)
            _push(self.ended[member, turn], np.full(len(new), steps))
            self.kept[member, turn] = min(self.kept[member, turn] + len(new), KEPT)
        if self.games[member]:
            winners = has_winners(margins(self.returns[np.arange(KEPT) < self.kept[..., None]]))
            self.scores[member] = self._score(member, np.ones((self._turns, KEPT)), winners)
            self.recent_scores[member] = self._score(member, self._weights(member, steps), winners)

    def rate(self, steps: int) -> None:
        """The likeliest rating of the learner, in which older results count for less."""
        snapshots = slice(self._snapshots)
        weights = self._weights(snapshots, steps).sum(2).min(1) * self._turns
        weights = np.append(weights, PRIOR_GAMES)  # draws against itself, which keep it finite
        ratings = np.append(self.ratings, self.rating)
        wins = weights @ np.append(self.recent_scores[snapshots], 0.5)
        low, high = ratings.min() - 2000, ratings.max() + 2000
        while high - low > 0.01:
            middle = (low + high) / 2
            too_low = weights @ _expected(middle - ratings) < wins
            low, high = (middle, high) if too_low else (low, middle)
        self.rating[...] = (low + high) / 2

    def hardness(self) -> np.ndarray:
        """Each member's squared chance of beating the learner, as in AlphaStar."""
        expected = np.full_like(self.scores, 0.5)
        expected[: self._snapshots] = _expected(self.rating - self.ratings)
        wins = self.games * self.scores + PRIOR_GAMES * expected
        return (1 - wins / (self.games + PRIOR_GAMES)) ** 2

    def state(self, filled: int) -> dict[str, Tensor]:
        """Views of the arrays, without the games of the places after the first `filled`."""
        arrays = {k: x for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        for name in ("returns", "ended"):
            games = arrays[name]
            arrays |= {name: games[:filled], f"others_{name}": games[self._snapshots :]}
        return {name: torch.from_numpy(x) for name, x in arrays.items()}

    def _weights(self, members: int | slice, steps: int) -> np.ndarray:
        """`[..., turns, KEPT]`: each game's, by its age. Only an empty place has 0."""
        halvings = np.minimum((steps - self.ended[members]) / self.half_life, 100)
        return np.exp2(-halvings) * (np.arange(KEPT) < self.kept[members][..., None])

    def _score(self, member: int, weights: np.ndarray, winners: bool) -> float:
        """On each side, the learner's margins are held against those that the member had there."""
        filled = np.arange(KEPT) < self.kept[member][:, None]
        turn, weights = filled.nonzero()[0], weights[filled]
        found, scores = margins(self.returns[member][filled]), []
        for side in range(self._turns):
            mine, theirs = turn != side, turn == side
            beaten = placements(
                found[mine, side], found[theirs, side], weights[theirs], winners=winners
            )
            scores.append(np.average(beaten, weights=weights[mine]))
        return float(np.mean(scores))


def _push(kept: np.ndarray, new: np.ndarray) -> None:
    kept[:] = np.concatenate([new, kept])[: len(kept)]


def _expected(lead: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(lead / (2 * ELO))
