"""A lockstep task's clock on its device, so that one CUDA graph fits every rollout.

A graph cannot branch, so a step that may end an episode always computes the restart, and keeps it
only if the clock says so. The new episodes are drawn before the rollout, in the order in which the
task itself would draw them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil, gcd
from typing import TYPE_CHECKING

import torch
from torch import Tensor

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
        self._stride = self._widest_stride()
        self._spare = ceil(steps / task.length)  # a row after those that a rollout can need
        self._drawn = {k: torch.stack([x] * (self._spare + 1)) for k, x in task._variables.items()}
        self.now = task._each_clock()  # [B]
        self._next = torch.zeros_like(self.now)  # [B] of the drawn episodes

    def fits(self) -> bool:
        """Whether episodes can end on the steps that this was built for, and none is overdue."""
        task = self._task
        on_time = max(task._clocks()) < task.length == self._length
        return on_time and self._stride == self._widest_stride()

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """Inside, the task must take all its steps, whether its Python runs or a replay does."""
        task, clocks = self._task, self._task._clocks()
        self.now.copy_(task._each_clock())
        self._next.zero_()
        self._draw(clocks)
        steps = self._replay.task_step(self.advance), self._replay.task_step(self.restart)
        task.clock, task._device_clock = clocks[0] % self._stride, self  # the same in every rollout
        self._advance, self._restart = steps
        try:
            yield
        finally:
            clocks = [(clock + self._steps) % self._length for clock in clocks]
            task.clock, task._device_clock = clocks[0], None
            if task.cohorts:
                task.cohorts.clocks = clocks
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
        """Start the next episode where this one is over. Returns the step that was just taken."""
        task, over = self._task, self.now == self._task.length
        final = None if task._terminates else tree_map(torch.clone, task._ordinary.view)
        for name, x in task._variables.items():
            drawn = self._drawn[name].gather(0, self._rows(self._next, x))[0]
            x.copy_(drawn.where(task._by_env(over, x), x))
        self._next.add_(over).clamp_(max=self._spare)
        self.now.masked_fill_(over, 0)
        task._observe()
        return task._ending(over, final)

    def _widest_stride(self) -> int:
        """Between the steps on which an episode can end. Cuts between rollouts leave it alone."""
        first, *others = self._task._clocks()
        return gcd(self._steps, self._length, *(clock - first for clock in others))

    def _draw(self, clocks: list[int]) -> None:
        """Once for each step that ends any episode. An environment keeps the draws of its own."""
        variables, length = self._task._variables, self._length
        kept = tree_map(torch.clone, variables)
        endings = {
            step for clock in clocks for step in range(length - clock, self._steps + 1, length)
        }
        for step in sorted(endings):
            self._task._start()
            ended_before = (self.now + (step - 1)) // length
            for name, x in variables.items():
                self._drawn[name].scatter_(0, self._rows(ended_before, x), x[None])
        tree_map(Tensor.copy_, variables, kept)

    def _rows(self, index: Tensor, variable: Tensor) -> Tensor:
        """`index [B]` as an index into the episodes that are drawn for this variable."""
        return self._task._by_env(index, variable).expand(1, *variable.shape)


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
