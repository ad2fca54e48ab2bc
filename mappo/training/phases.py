"""Whether the loop's two phases, the rollout and the update, are each replayed as a whole."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from mappo.adapters.batched.observed_masks import MaskedByObservation
from mappo.algorithm.collector import Collector
from mappo.algorithm.execution import AS_WRITTEN
from mappo.algorithm.precision import products
from mappo.config import Config
from mappo.models.replayable import is_replayable, replayable
from mappo.replay.cuda_recorder import CudaRecorder
from mappo.replay.guards import is_all_ours

T = TypeVar("T")


@replayable
def whole_rollout(collect: Callable[[], T]) -> T:
    """What is replayed in place of the loop's own method, which would depend on all of the loop."""
    return collect()


class Phases:
    def __init__(self, config: Config, task: Any, collector: Collector) -> None:
        self._config, self._task, self._collector = config, task, collector
        self._rollout = self.update = AS_WRITTEN
        self._on_tape = False  # whether the whole rollout may be one
        self._graph: Any = None  # the rollout's, if it may get one
        self._clock: Any = None  # a `Lockstep` task's, in compiled or captured rollouts
        self._built_in = is_replayable(type(task)) and hasattr(task, "clock_for_replay")
        self._compiled = config.compile and config.replay != "off"
        if self._built_in and self._compiled:
            self._set_clock()
        elif self._built_in and task.repeats_after(collector.length):
            self._rollout, self._on_tape = collector.replay, collector.rollout.done.is_cpu

    def use_graphs(self, recorder: CudaRecorder, why_not_update: str | None) -> None:
        from mappo.replay.graphs import CudaReplay, warn_eager

        config, collector, task = self._config, self._collector, self._task
        device, own_code = collector.rollout.done.device, config.replay == "all"
        graph = partial(CudaReplay, recorder, device, own_code=own_code, compiled=self._compiled)
        if why_not_rollout := self._why_rollout_needs_host():
            warn_eager("The rollout", why_not_rollout)
        else:
            skipped = {(id(collector), "metrics"), (id(collector), "abandoned")}
            self._rollout = self._graph = graph(
                "The rollout",
                skipped=skipped | {(id(task), "clock"), (id(task), "cohorts")},
                promised=None if self._built_in else task,
            )
        if why_not_update:
            warn_eager("The update", why_not_update)
        else:
            self.update = graph("The update")

    def collect(self, method: Callable[[], T]) -> T:
        collector = self._collector
        if self._clock and not (self._clock.fits() or self._set_clock()):
            return method()
        replayed = self._rollout(whole_rollout, collector.networks, collector)
        if self._clock and (
            replayed is not whole_rollout or (self._compiled and is_all_ours(collector.env))
        ):
            with self._clock.rollout():
                return replayed(method)
        if self._built_in and replayed is whole_rollout:
            with self._task.replaying(collector.replay):
                return method()
        with products(collector.kernels if self._on_tape else None):  # a tape skips this setting
            return replayed(method)

    def collect_first(self, method: Callable[[], T]) -> T:
        """For a first rollout that differs from the later ones, and so must not become their tape.

        A graph's first call runs as written anyway.
        """
        if not self._on_tape or self._graph:
            return self.collect(method)
        replay, self._collector.replay = self._collector.replay, AS_WRITTEN
        try:
            return method()
        finally:
            self._collector.replay = replay

    def task_changed(self) -> None:
        """A graph holds a task's Python numbers as they were, so it is captured again."""
        if self._graph:
            self._graph.forget()

    def _why_rollout_needs_host(self) -> str | None:
        task = self._task.task if isinstance(self._task, MaskedByObservation) else self._task
        if not vars(type(task)).get("fits_cuda_graph"):
            return "that needs a tensor task whose own class declares fits_cuda_graph = True."
        if hasattr(task, "clock_for_replay") and not self._set_clock():
            return (
                f"its task counts in Python, so rollout.length must be a multiple of {task.length}."
            )
        return None

    def _set_clock(self) -> bool:
        """Returns whether the new clock can keep the time of the next rollout."""
        self._clock = self._task.clock_for_replay(self._collector.length, self._collector.replay)
        self.task_changed()  # a graph holds the old clock's tensors
        return self._clock.fits()
