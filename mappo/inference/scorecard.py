"""From the steps of a match to the totals of its episodes, and from those to scores."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mappo.algorithm.episodes import EpisodeLog
from mappo.errors import RunError
from mappo.inference.intervals import mean_interval, round_means, share_luck


@dataclass(frozen=True)
class Score:
    """One group's return per agent, over the episodes of an evaluation."""

    mean: float
    """The mean over the episodes."""
    low: float | None
    """The lower end of the mean's 95% interval, or `None` if only one episode counts."""
    high: float | None
    """The upper end of that interval."""
    std: float | None
    """The standard deviation over the episodes, or `None` for a single one."""
    length: float
    """The mean number of steps for which an agent was live."""
    returns: list[float]
    """The return of each episode."""


@dataclass(frozen=True)
class PlayedStep:
    frame: Any  # environment 0 before the step, if pictures are wanted
    # By Python environment in which an episode begins, a hash of its observations.
    starts: dict[int, int]  # before the step
    next_starts: dict[int, int]  # after it
    live: dict[str, Tensor]  # [B, A] before the step
    first: dict[str, Tensor]  # [B, A] before the step
    acting: dict[str, Tensor]  # [B, A] before the step
    reward: dict[str, Tensor]  # [B, A]
    truncated: dict[str, Tensor]  # [B, A]
    done: Tensor  # [B]
    finished: Tensor  # [B] done, and not by a crash
    metrics: dict[str, Tensor]  # [B] each, with NaN where one is not reported


class Scorecard:
    """The totals of each episode. Environment `b` of `B` plays the episodes `b`, `b + B` and so on.

    That is set beforehand, since taking the first ones to end would favour short episodes. Whoever
    plays, an episode's number thus stands for the same episode of the same environment.
    """

    def __init__(
        self, logs: Mapping[str, EpisodeLog], episodes: int, envs: int, by_slot: bool
    ) -> None:
        self.episodes, self.envs, self._logs, self._by_slot = episodes, envs, logs, by_slot
        # By group [3, episodes, A]: each slot's return, its steps, and how many agents held it.
        # Without `by_slot`, the last axis holds only their sum.
        self.totals = {
            name: np.zeros((3, episodes, log.open.shape[2] if by_slot else 1))
            for name, log in logs.items()
        }
        self._number = np.arange(envs)  # of the episode that each environment is playing
        self._age = np.zeros(envs, int)
        self._starts = np.arange(episodes + envs)  # all unlike, until the steps say otherwise
        # By metric: [2, episodes] its last value and its mean; [2, envs] its sum and count so far.
        self._metrics: dict[str, np.ndarray] = defaultdict(lambda: np.full((2, episodes), np.nan))
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, envs)))

    @property
    def unfinished(self) -> int:
        """The episodes that are under way, or have not begun."""
        return self.episodes - int((self._number // self.envs).sum())

    @property
    def longest(self) -> int:
        """The steps of the oldest episode that is under way."""
        return int(self._age.max())

    def add(self, step: PlayedStep) -> None:
        counting, done = self._number < self.episodes, step.done.cpu().numpy()
        ended = counting & step.finished.cpu().numpy()
        self._add_starts(step.starts, counting)
        for name in self._logs:
            self._add_rewards(name, step, ended)
        for name, values in step.metrics.items():
            self._add_metric(name, values.double().cpu().numpy(), ended)
        for name, sums in self._sums.items():
            total, count = sums[:, ended]
            self._metrics[name][1, self._number[ended]] = total / np.where(count, count, np.nan)
            sums[:, done] = 0
        self._number += self.envs * ended
        self._add_starts(step.next_starts, ended)  # so that even one round has another to compare
        self._age = (self._age + 1) * (counting & ~done)

    def shares_luck(self) -> bool:
        """Whether the copies of the environment played the same episodes."""
        returns = np.stack([totals[0].sum(1) for totals in self.totals.values()], 1)
        return share_luck(self._starts, returns, self.envs)

    def shared_luck_note(self) -> str:
        return (
            f"The copies of the environment play the same episodes, so these {self.episodes:,} "
            f"count as {ceil(self.episodes / self.envs):,}. Make its reset(seed=...) seed all of "
            "its random numbers. If it takes a seed only when it is built, give a function that "
            "builds it with seed=random.randrange(2**31)."
        )

    def notes(self) -> list[str]:
        return [self.shared_luck_note()] if self.shares_luck() else []

    def scores(self) -> dict[str, Score]:
        """Of each group that took part in an episode."""
        draws = np.arange(self.episodes) // (self.envs if self.shares_luck() else 1)
        scores = {}
        for name, totals in self.totals.items():
            returns, steps, agents = totals.sum(2)
            if (took_part := agents > 0).any():
                returns, steps = (x[took_part] / agents[took_part] for x in (returns, steps))
                scores[name] = _score(returns, steps, draws[took_part])
        return scores

    def final(self) -> dict[str, float]:
        """Each metric at an episode's last step, averaged over the episodes."""
        return self._metric_means(0)

    def info(self) -> dict[str, float]:
        """Each metric's mean over an episode's steps, averaged over the episodes."""
        return self._metric_means(1)

    def _add_starts(self, starts: dict[int, int], wanted: np.ndarray) -> None:
        for env, start in starts.items():
            if wanted[env]:
                self._starts[self._number[env]] = start

    def _add_rewards(self, group: str, step: PlayedStep, ended: np.ndarray) -> None:
        reward, live, first = (x[group][None] for x in (step.reward, step.live, step.first))
        logged = self._logs[group].add(reward, live, step.done[None], first=first)
        if not ended.any():
            return
        rows = [logged.returns[0], logged.lengths[0], logged.holders()[0].double()]
        totals = torch.stack(rows).cpu().numpy()[:, ended]
        if not np.isfinite(totals).all():
            raise RunError(f"The environment paid group {group!r} NaN or infinity. Fix it.")
        kept = totals if self._by_slot else totals.sum(2, keepdims=True)
        self.totals[group][:, self._number[ended]] = kept

    def _add_metric(self, name: str, values: np.ndarray, ended: np.ndarray) -> None:
        given = ~np.isnan(values)
        with np.errstate(invalid="ignore"):  # infinities of both signs
            self._sums[name] += [np.where(given, values, 0), given]
        self._metrics[name][0, self._number[ended]] = values[ended]

    def _metric_means(self, row: int) -> dict[str, float]:
        given = {name: x[row][~np.isnan(x[row])] for name, x in self._metrics.items()}
        return {
            name: float(x.mean()) for name, x in given.items() if len(x) and np.isfinite(x).all()
        }


def _score(returns: np.ndarray, lengths: np.ndarray, draws: np.ndarray) -> Score:
    low, high = mean_interval(round_means(returns, draws)) or (None, None)
    std = float(returns.std(ddof=1)) if len(returns) > 1 else None
    return Score(float(returns.mean()), low, high, std, float(lengths.mean()), returns.tolist())
