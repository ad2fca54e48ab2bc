"""A clock for each environment, for a task whose episodes may end before the time limit.

No step asks the device whether an episode has ended. So every step draws a new episode for every
environment, and keeps it only where the old one is over.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mappo.algorithm.execution import AS_WRITTEN
from mappo.models.replayable import replayable
from mappo.spec import Outcome, TimeStep, View
from mappo.trees import Tree, tree_items, tree_map

if TYPE_CHECKING:
    from mappo_envs.lockstep import Lockstep


@replayable
class StaggeredClock:
    """Steps a task whose variables all have the environments on their last axis."""

    def __init__(self, task: "Lockstep", finished: Tensor) -> None:
        self._task, self._finished = task, finished
        self.replay = AS_WRITTEN  # for `rollout`
        self._replayed: tuple[Callable[..., None], ...] | None = None
        self.now = torch.zeros_like(finished, dtype=torch.long)  # [B] steps taken in each episode
        self._over, self._cut = torch.zeros_like(finished), torch.zeros_like(finished)
        self._kept = tree_map(torch.clone, task._variables)

        def by_agent(flag: Tensor, group: str) -> Tensor:
            return flag[:, None].expand_as(task.reward[group])

        ordinary = task._ordinary
        groups = ordinary.view.groups.items()
        slots = {g: replace(x, first=by_agent(self._over, g)) for g, x in groups}
        outcomes = {
            g: Outcome(x.reward, by_agent(finished, g), by_agent(self._cut, g), x.waits)
            for g, x in ordinary.outcomes.items()
        }
        view = View(slots, self._over, ordinary.view.state)
        final = tree_map(torch.clone, ordinary.view)
        self._step = TimeStep(view, outcomes, final, ordinary.metrics)
        copies, originals = _leaves(self._kept, final), _leaves(task._variables, ordinary.view)
        self._put_aside = list(zip(copies, originals, strict=True))

    def fits(self) -> bool:
        """Unlike a `DeviceClock`, this suits rollouts and episodes of any length."""
        return True

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """Inside, all of a step but its random draws goes through `replay`."""
        self._replayed = self.replay.task_step(self.advance), self.replay.task_step(self.restart)
        try:
            yield
        finally:
            self._replayed = None

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        advance, restart = self._replayed or (self.advance, self.restart)
        with torch.no_grad() if self._replayed else torch.inference_mode():
            advance(actions)
            self._task._start()
            restart()
        return self._step

    def advance(self, actions: dict[str, Tree]) -> None:
        """Take the step, and put aside what `_start` and the next `_observe` write over."""
        task = self._task
        self.now += 1
        task._advance(actions)
        task._observe()
        torch.bitwise_or(self.now >= task.length, self._finished, out=self._over)
        torch.bitwise_xor(self._over, self._finished, out=self._cut)
        for kept, x in self._put_aside:
            kept.copy_(x)

    def restart(self) -> None:
        """Go back to the old episodes, except where they are over."""
        goes_on = ~self._over
        for name, x in self._task._variables.items():
            if x.is_floating_point():  # exact for finite numbers, and much faster than `where`
                x.lerp_(self._kept[name], goes_on.to(x.dtype))
            else:
                x.copy_(self._kept[name].where(goes_on, x))
        self.now.masked_fill_(self._over, 0)
        self._task._observe()


def _leaves(variables: dict[str, Tensor], view: View) -> list[Tensor]:
    observations = {name: slots.observation for name, slots in view.groups.items()}
    return [x for _, x in tree_items((variables, observations, view.state))]
