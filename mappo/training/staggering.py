"""Spreads out the environments' resets, so that every update sees all phases of an episode.

Environments that start together, and whose episodes last equally long, stay in step for ever. So
most of them have one episode cut short, each at the end of another rollout.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mappo.system.ranks import Ranks
from mappo.system.seeds import stream_seed
from mappo.training.opened_envs import OpenedEnvs
from mappo.training.plan import Plan

FEWEST_EPISODES = 2  # that each environment must still have time for, to make up for its cut one
NEVER = -1  # in the place of a number of rollouts
STATE_KEYS = ("staggering/steps", "staggering/watched", "staggering/due")


class Cuts(NamedTuple):
    """What one rollout has led to."""

    envs: np.ndarray | None = None  # [B] whose episodes are cut at its end, if any are
    chosen: int | None = None  # the episodes that began after so many of its steps may be cut


class Staggering:
    """Lasts from one reset of all environments to the next."""

    def __init__(self, plan: Plan, ranks: Ranks, envs: OpenedEnvs) -> None:
        config, self._envs, self._rollout = plan.config, envs, plan.length
        self._horizon = max(config.steps, config.schedule_steps or 0)
        self._all_envs = plan.envs * ranks.size
        self._seed = stream_seed(plan.seed, "environment", ranks.rank)
        self._steps = np.array(0)  # of the first episodes, while they are watched
        self._watched = np.full(plan.envs, envs.can_cut)  # it is in its first episode
        self._due = np.full(plan.envs, NEVER)  # the rollouts before its episode is cut

    def follow(self, done: Tensor, env_steps: int) -> Cuts:
        """Take `done [T, B]` of the rollout that brings the run to `env_steps`."""
        if self._finished:
            return Cuts()
        ends, chosen = done.cpu().numpy(), None
        if self._watched.any() and (found := self._watch(ends)):
            in_step, length, began = found
            steps_left = (self._horizon - env_steps) // self._all_envs
            if length > self._rollout and steps_left >= FEWEST_EPISODES * length:
                self._plan(in_step, length, age=len(ends) - began)
                chosen = began if (self._due != NEVER).any() else None
        self._due[ends[chosen:].any(0)] = NEVER  # it has fallen out of step by itself
        now = self._due == 0
        self._due[self._due != NEVER] -= 1
        return Cuts(now if now.any() else None, chosen)

    def state_dict(self) -> dict[str, Tensor]:
        """It is empty once there is nothing left to do."""
        arrays = () if self._finished else (self._steps, self._watched, self._due)
        return dict(zip(STATE_KEYS, map(torch.tensor, arrays), strict=False))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._watched[:], self._due[:] = False, NEVER
        if all(key in state for key in STATE_KEYS):
            arrays = self._steps, self._watched, self._due
            for array, key in zip(arrays, STATE_KEYS, strict=True):
                array[...] = state[key].cpu().numpy()

    @property
    def _finished(self) -> bool:
        return not self._watched.any() and bool((self._due == NEVER).all())

    def _watch(self, ends: np.ndarray) -> tuple[np.ndarray, int, int] | None:
        """Who is in step, how long their episodes last, and after which step those began.

        Unless a task declares the length, it is found when most first episodes end together.
        """
        watched, before, half = self._watched.copy(), int(self._steps), len(self._watched) / 2
        self._steps += len(ends)
        if length := self._envs.fixed_length:
            self._watched[:] = False
            return watched, length, 0
        first_ends = ends & (ends.cumsum(0) == 1) & watched
        self._watched &= ~ends.any(0)
        if self._watched.sum() <= half:
            self._watched[:] = False
        step = int(first_ends.sum(1).argmax())
        together = first_ends[step]
        return (together, before + step + 1, step + 1) if together.sum() > half else None

    def _plan(self, in_step: np.ndarray, length: int, age: int) -> None:
        """The episodes of `in_step [B]` last `length` steps, of which they have taken `age`."""
        # An episode can be cut at these ages. At 0, or at its full length, it is left as it is.
        ages = np.array([0, *range(age, length, self._rollout), length])
        count = in_step.sum()
        even = np.random.default_rng(self._seed).permutation(count) * length / count
        nearest = ages[np.searchsorted((ages[:-1] + ages[1:]) / 2, even)]
        self._due[in_step] = np.where(nearest % length, (nearest - age) // self._rollout, NEVER)
