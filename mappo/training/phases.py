"""Whether the loop's two phases, the rollout and the update, are each replayed as a whole."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from mappo.algorithm.collector import Collector
from mappo.algorithm.execution import AS_WRITTEN
from mappo.config import Config
from mappo.replay.cuda_recorder import CudaRecorder
from mappo.replay.guards import is_all_ours

if TYPE_CHECKING:
    from mappo_envs.device_clock import DeviceClock
    from mappo_envs.staggered import StaggeredClock

T = TypeVar("T")


class Phases:
    def __init__(self, config: Config, task: Any, batched: bool, collector: Collector) -> None:
        self._config, self._task, self._batched, self._collector = config, task, batched, collector
        self._rollout = self.update = AS_WRITTEN
        self._clock: DeviceClock | StaggeredClock | None = None
        self._compiled = config.compile and config.replay != "off"
        if self._compiled:
            self._keep_time_on_device()
        elif is_built_in(task) and (task.staggered or collector.length % task.length == 0):
            # A whole rollout is one tape. That skips a step counter in Python, so the rollout must
            # hold whole episodes, after which the counter is back where it was. Staggered episodes
            # are counted in a tensor.
            self._rollout = collector.replay

    def use_graphs(self, recorder: CudaRecorder, why_not_update: str | None) -> None:
        from mappo.replay.graphs import CudaReplay, warn_eager

        config, collector = self._config, self._collector
        device, own_code = collector.rollout.done.device, config.replay == "all"
        graph = partial(CudaReplay, recorder, device, own_code=own_code, compiled=self._compiled)
        if self._batched and getattr(self._task, "fits_cuda_graph", True):
            self._keep_time_on_device()
            self._rollout = graph(
                "The rollout",
                task=lambda: {"task": self._task, "collector.env": collector.env},
                skipped={
                    (id(collector), "env"),
                    (id(collector), "metrics"),
                    (id(collector), "abandoned"),
                },
            )
        else:
            warn_eager("The rollout", "that needs a tensor task, and this one steps in Python.")
        if why_not_update:
            warn_eager("The update", why_not_update)
        else:
            self.update = graph("The update")

    def collect(self, method: Callable[[], T]) -> T:
        replayed = self._rollout(method, self._collector.networks, self._collector)
        wanted = self._compiled or replayed is not method
        if self._clock and not self._clock.fits():
            self._keep_time_on_device()
        if self._clock and wanted and self._clock.fits() and is_all_ours(self._collector.env):
            with self._clock.rollout():
                return replayed()
        return replayed()

    def task_changed(self) -> None:
        """A graph holds the task's Python numbers as they were, so it is captured again."""

    def _keep_time_on_device(self) -> None:
        if is_built_in(self._task):
            steps = self._collector.replay if self._compiled else AS_WRITTEN
            self._clock = self._task.clock_on_device(self._collector.length, steps)


def is_built_in(task: object) -> bool:
    return type(task).__module__.startswith("mappo_envs.")
