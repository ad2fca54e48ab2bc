"""A lockstep task's rules behind a replay, in rollouts that cannot be replayed as a whole.

The task keeps its clocks and its restarts in Python. The rules get the time as a tensor.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from mappo.algorithm.execution import Replay
from mappo.models.replayable import replayable
from mappo.trees import Tree

if TYPE_CHECKING:
    from mappo_envs.lockstep import Lockstep


@replayable
class ReplayedRules:
    def __init__(self, task: "Lockstep") -> None:
        self._task = task
        self.now: Tensor | None = None  # [B] while the rules run

    def replayed(self, replay: Replay) -> Callable[[dict[str, Tree]], None] | None:
        """What moves the task in the next rollout, or None if the rules must run as written."""
        task = self._task
        rules = replay.ignoring(task, "clock", "cohorts")(self.run)
        return None if rules == self.run else lambda actions: rules(actions, task._each_clock())

    def run(self, actions: dict[str, Tree], now: Tensor) -> None:
        self.now = now
        try:
            self._task._advance_and_observe(actions)
        finally:
            self.now = None
