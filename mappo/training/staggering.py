"""Spreads out the environments' resets, so that every update sees all phases of an episode.

Environments that start together, and whose episodes last equally long, stay in step for ever. So
most of them have one episode cut short, each at the end of another rollout.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mappo.system.ranks import Ranks
from mappo.system.seeds import stream_seed
from mappo.training.opened_envs import OpenedEnvs
from mappo.training.plan import Plan

FEWEST_EPISODES = 3  # that each environment must have time for, or the cut ones weigh too much
NEVER = -1  # in the place of a number of rollouts


class Cuts(NamedTuple):
    left_out: np.ndarray | None  # [T, B] an episode that was to be cut has ended by itself
    now: np.ndarray | None  # [B] the episodes to cut after this rollout


class Staggering:
    """Lasts for as long as the environments go without a reset of them all."""

    def __init__(self, plan: Plan, ranks: Ranks, env_steps: int) -> None:
        config, self._rollout = plan.config, plan.length
        self._run = max(config.steps, config.schedule_steps or 0) // (plan.envs * ranks.size)
        self._seed = stream_seed(plan.seed, "environment", ranks.rank)
        self._opened_at = np.array(env_steps // (plan.envs * ranks.size))
        self._steps = np.array(0)  # since then, while the first episodes are watched
        self._watched = np.ones(plan.envs, bool)  # it is in its first episode
        self._due = np.full(plan.envs, NEVER)  # the rollouts before its episode is cut

    @property
    def state(self) -> dict[str, Tensor]:
        """The live arrays. Copy into them to restore them."""
        names = ("opened_at", "steps", "watched", "due")
        arrays = self._opened_at, self._steps, self._watched, self._due
        return dict(zip(names, map(torch.from_numpy, arrays), strict=True))

    def follow(self, done: Tensor, envs: OpenedEnvs) -> Cuts:
        """Take a rollout's `done [T, B]`, which is not read once there is nothing left to do."""
        if not (envs.can_cut and (self._watched.any() or (self._due != NEVER).any())):
            return Cuts(None, None)
        ends = done.cpu().numpy().copy()
        if self._watched.any():
            began = self._watch(ends, envs.fixed_length)
            ends[:began] = False
        # Those that are cut are the long ones, so the logs must not keep the short ones either.
        left_out = ends & (ends.cumsum(0) == 1) & (self._due != NEVER)
        self._due[left_out.any(0)] = NEVER
        now = self._due == 0
        self._due[self._due != NEVER] -= 1
        return Cuts(left_out, now)

    def _watch(self, ends: np.ndarray, fixed_length: int | None) -> int:
        """Plan the cuts once the episodes' length is known. Returns the step at which those began.

        Unless a task declares it, it is the step at which most first episodes end together.
        """
        before, self._steps[()] = int(self._steps), self._steps + len(ends)
        if fixed_length:
            self._plan(self._watched, fixed_length, age=len(ends))
            self._watched[:] = False
            return 0
        first_ends = ends & (ends.cumsum(0) == 1) & self._watched
        step, half = int(first_ends.sum(1).argmax()) + 1, len(self._watched) / 2
        if (together := first_ends[step - 1]).sum() > half:
            self._plan(together, before + step, age=len(ends) - step)
        self._watched &= ~first_ends.any(0)
        if self._watched.sum() <= half:
            self._watched[:] = False
        return step

    def _plan(self, in_step: np.ndarray, length: int, age: int) -> None:
        """The episodes of `in_step [B]` last `length` steps, of which they have taken `age`."""
        steps_left = self._run - self._opened_at - self._steps
        if length <= self._rollout or steps_left < FEWEST_EPISODES * length:
            return
        # An episode can be cut at these ages. At 0, or at its full length, it is left as it is.
        ages = np.array([0, *range(age, length, self._rollout), length])
        count = in_step.sum()
        even = np.random.default_rng(self._seed).permutation(count) * length / count
        nearest = ages[np.searchsorted((ages[:-1] + ages[1:]) / 2, even)]
        self._due[in_step] = np.where(nearest % length, (nearest - age) // self._rollout, NEVER)
