"""The logged means over episodes: `return/`, `episode_length/` and `final/`.

The episodes that happen to end in one rollout are no fair sample, since short ones end first. So an
episode counts only once all have ended that began no later than it did. Time is told in the run's
environment steps.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mappo.algorithm.episodes import ENDS
from mappo.run.plain_state import LazyState, PlainState, State
from mappo.system.ranks import Ranks

ENOUGH_EPISODES, LONGEST_SHARE = 100, 0.1  # of the run, past which a mean makes do with fewer
# Nothing waits for open episodes that are this rare, and so many times as long as the others.
RARE_SHARE, RARE_LENGTH = 0.05, 10
STEPS = "(steps)"  # among the metrics: the environment steps that episodes took
LEFT_OUT = -1  # as the start of an episode that does not count

Sums = dict[str, np.ndarray]  # by metric, `[..., 2]`: a sum and a count. `ENDS` counts all episodes


@dataclass(frozen=True)
class _Log:
    starts: np.ndarray  # [B] of the open episodes
    waits_for: np.ndarray  # [N] for each row of `waiting`, the start of an open episode
    waiting: Sums  # [N, 2] episodes that have ended, and do not count yet
    recent: tuple[Sums, ...] = ()  # those that came to count in each update, newest first
    awaited_from: int = (
        0  # an open episode that began earlier counts when it ends, and holds up none
    )


class Curves:
    def __init__(self, envs: int, ranks: Ranks, horizon: int, now: int) -> None:
        """`horizon` is the length of the run."""
        self._ranks, self._horizon = ranks, horizon
        self._fewest = min(ENOUGH_EPISODES, envs * ranks.size)
        self._log = _Log(np.full(envs, now), np.zeros(0, int), {})
        self.played_at = now  # the mean time at which the newest episodes that count were played

    def add(
        self,
        ended: Mapping[str, np.ndarray],
        after: np.ndarray,
        began: int,
        now: int,
        *,
        left_out: int | None = None,
    ) -> dict[str, float]:
        """The metrics after the rollout from `began` to `now`, from `episodes.by_start`.

        It has the means only if more episodes have come to count. None counts of those that began
        after `left_out` steps of the rollout: some are cut, and the others would be the short ones.
        """
        log, envs = self._log, len(after)
        length = len(ended[ENDS]) - envs
        times = began + np.arange(length + 1) * ((now - began) // length)  # before each step
        starts = np.concatenate([log.starts, times[1:]])
        # A sum of the steps at which episodes ended becomes one of the times at their middles.
        steps, count = ended[ENDS].T
        durations = count * (began - starts) + steps * (times[1] - began)
        middles, own_steps = count * starts + durations / 2, durations * length / (now - began)
        ended = {
            **ended,
            ENDS: np.stack([middles, count], 1),
            STEPS: np.stack([own_steps, count], 1),
        }

        open_starts = np.where(after > 0, times[after.astype(int)], log.starts)
        if left_out is not None:
            for x in (starts, open_starts):
                x[x == times[left_out]] = LEFT_OUT
        kept = (count > 0) & (starts != LEFT_OUT)
        sums = _stacked(log.waiting, len(log.waits_for), {k: x[kept] for k, x in ended.items()})
        begun, awaited = np.concatenate([log.waits_for, starts[kept]]), log.awaited_from
        ages = (now - open_starts) * length / (now - began)
        counting = open_starts >= awaited
        awaited = max(awaited, _after_outliers(open_starts[counting], ages[counting], begun, sums))
        barriers = np.unique(open_starts[open_starts >= awaited])
        rows = np.searchsorted(barriers, begun, "right")
        rows, places = np.unique(np.append(rows, 0), return_inverse=True)  # 0 waits for nothing
        sums = {name: _added_up(x, places[:-1], len(rows)) for name, x in sums.items()}
        waiting = {name: x[1:] for name, x in sums.items()}
        self._log = replace(
            log,
            starts=open_starts,
            waits_for=barriers[rows[1:] - 1],
            waiting=waiting,
            awaited_from=awaited,
        )
        return self._means(_total(self._ranks.gather({k: x[0] for k, x in sums.items()})), now)

    def cut(self, envs: np.ndarray, now: int) -> None:
        """`[B]`: new episodes take the place of these open ones."""
        self._log = replace(self._log, starts=np.where(envs, now, self._log.starts))

    def restart(self, first: np.ndarray, now: int) -> None:
        """Forget the open episodes and those that wait for them. `first` `[B]` marks new ones."""
        starts = np.where(first, now, LEFT_OUT)
        self._log = replace(self._log, starts=starts, waits_for=np.zeros(0, int), waiting={})

    def state_dict(self) -> State:
        state = vars(self._log)  # nothing in it is ever changed in place
        return LazyState(state, lambda: PlainState.copy_of(state, "The curves"))

    def load_state_dict(self, state: State, device: torch.device) -> None:
        self._log = _Log(**state.value(device))

    def _means(self, new: Sums, now: int) -> dict[str, Any]:
        if not new[ENDS][1]:
            return {"episodes": 0}
        before, recent = self._log.recent, [new]
        steps, episodes = new[STEPS]
        for sums in before:
            if self._is_enough(episodes, steps, now):
                break
            recent.append(sums)
            steps, episodes = steps + sums[STEPS][0], episodes + sums[STEPS][1]
        self._log, totals = replace(self._log, recent=tuple(recent)), _total(recent)
        if totals.pop(STEPS)[1] < self._fewest:
            return {"episodes": 0}
        is_first = sum(sums[ENDS][1] for sums in before) < self._fewest
        count = int((totals if is_first else new)[ENDS][1])
        means = {name: float(x[0] / x[1]) for name, x in totals.items() if x[1]}
        del means[ENDS]
        self.played_at = int(new[ENDS][0] / new[ENDS][1])
        return means | {"episodes": count, "episodes_averaged": int(totals[ENDS][1])}

    def _is_enough(self, episodes: int, steps: float, now: int) -> bool:
        """One episode for each environment over a tenth of the run, or two over a tenth so far."""
        return (
            episodes >= ENOUGH_EPISODES
            or (episodes >= self._fewest and steps >= LONGEST_SHARE * self._horizon)
            or (episodes >= 2 * self._fewest and steps >= LONGEST_SHARE * now)
        )


def _after_outliers(starts: np.ndarray, ages: np.ndarray, begun: np.ndarray, ended: Sums) -> int:
    """The time before which the open episodes, of these starts and ages, are not worth a wait.

    `ended` has the episodes that wait, and `begun` says when those of each row began.
    """
    steps, counts = ended[STEPS].T
    is_old = ages * counts.sum() > RARE_LENGTH * steps.sum()
    first_of_others = starts[~is_old].min(initial=np.iinfo(starts.dtype).max)
    is_rare = 0 < is_old.sum() <= RARE_SHARE * counts[begun < first_of_others].sum()
    return int(starts[is_old].max()) + 1 if is_rare else 0


def _stacked(first: Sums, rows: int, second: Sums) -> Sums:
    """The rows of both. An environment need not report a metric in every rollout."""
    parts = ((first, rows), (second, len(second[ENDS])))
    return {
        name: np.concatenate([x.get(name, np.zeros((size, 2))) for x, size in parts])
        for name in second | first
    }


def _added_up(sums: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    return np.stack([np.bincount(places, column, size) for column in sums.T], 1)


def _total(parts: list[Sums]) -> Sums:
    total: Sums = {}
    for sums in parts:
        total |= {name: total.get(name, 0) + x for name, x in sums.items()}
    return total
