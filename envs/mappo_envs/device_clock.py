"""A lockstep task's clock on its device, so that one CUDA graph fits every rollout.

A graph cannot branch, so a step that may end an episode always computes the restart, and keeps it
only if the clock says so. The new episodes are drawn before the rollout, in the order in which the
task itself would draw them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil, gcd
from typing import TYPE_CHECKING

import torch

from mappo.algorithm.execution import AS_WRITTEN, Replay
from mappo.models.replayable import replayable
from mappo.spec import TimeStep
from mappo.trees import Tree, tree_map

if TYPE_CHECKING:
    from mappo_envs.lockstep import Lockstep


@replayable
class DeviceClock:
    """Steps a task through rollouts of `steps` steps."""

    def __init__(self, task: "Lockstep", steps: int, replay: Replay = AS_WRITTEN) -> None:
        self._task, self._steps, self._replay = task, steps, replay
        self._length = task.length
        self._stride = gcd(steps, task.length)  # between the steps on which an episode can end
        self._most = ceil(steps / task.length)  # episodes that can start in one rollout
        self._drawn = {k: x.new_zeros(self._most, *x.shape) for k, x in task._variables.items()}
        self.now = torch.zeros((), dtype=torch.long, device=task.generator.device)
        self._next = self.now.new_zeros(1)  # of the drawn episodes

    def fits(self) -> bool:
        """Whether episodes are still as long as when this was built, and none is overdue."""
        return self._task.clock < self._task.length == self._length

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """Inside, the task must take all its steps, whether its Python runs or a replay does."""
        task, start = self._task, self._task.clock
        starts, end = divmod(start + self._steps, task.length)
        self._draw(starts)
        self.now.fill_(start)
        self._next.zero_()
        steps = self._replay.task_step(self.advance), self._replay.task_step(self.restart)
        task.clock, task._device_clock = start % self._stride, self  # the same in every rollout
        self._advance, self._restart = steps
        try:
            yield
        finally:
            task.clock, task._device_clock = end, None
            del self._advance, self._restart

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        task = self._task
        self._advance(actions)
        task.clock = (task.clock + 1) % self._stride
        return task._ordinary if task.clock else self._restart()

    def advance(self, actions: dict[str, Tree]) -> None:
        self.now += 1
        self._task._advance(actions)
        self._task._observe()

    def restart(self) -> TimeStep:
        """Start the next episode if this one is over. Returns the step that was just taken."""
        task, over = self._task, self.now == self._task.length
        final = None if task._terminates else tree_map(torch.clone, task._ordinary.view)
        for name, x in task._variables.items():
            x.copy_(torch.where(over, self._drawn[name].index_select(0, self._next)[0], x))
        self._next.add_(over).clamp_(max=self._most - 1)
        self.now.masked_fill_(over, 0)
        task._observe()
        step = tree_map(lambda x, y: x if x is y else x.where(over, y), task._last, task._ordinary)
        return replace(step, final=final)

    def _draw(self, episodes: int) -> None:
        variables = self._task._variables
        kept = tree_map(torch.clone, variables)
        for index in range(episodes):
            self._task._start()
            for name, x in variables.items():
                self._drawn[name][index] = x
        tree_map(torch.Tensor.copy_, variables, kept)


class PythonClock:
    """A task's own step counter, which a replay skips. So a rollout must hold whole episodes."""

    def __init__(self, task: "Lockstep", steps: int) -> None:
        self._task, self._steps = task, steps

    def fits(self) -> bool:
        return self._task.repeats_after(self._steps)

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """The counter ends where it began, even if a capture broke off halfway."""
        start = self._task.clock
        yield
        self._task.clock = start
