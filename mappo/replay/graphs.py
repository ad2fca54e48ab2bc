"""Replay on a GPU: a function is recorded once as a CUDA graph, and then replayed.

Networks this small are bound by kernel launches, and a replay launches them all in one call. The
function must keep what lasts in tensors that it changes in place, and never read one back.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from mappo.algorithm.execution import Replay
from mappo.errors import MappoWarning
from mappo.replay.guards import NotReplayable, dependencies
from mappo.trees import named_leaves

T = TypeVar("T")


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def warm_up(self, function: Callable[[], T]) -> tuple[T, str | None]:
        """A real call, on a side stream as capture wants, in which libraries set themselves up.

        Also returns where it waited for the device, if it did. A capture would break there, and a
        broken capture can leave random streams unusable.
        """
        torch.cuda.synchronize(self._device)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize(self._device)
        waits = [w for w in caught if "called a synchronizing" in str(w.message)]
        return (
            result,
            f"{waits[0].filename}:{waits[0].lineno} waits for the GPU." if waits else None,
        )

    def record(
        self, function: Callable[[], T], generators: Sequence[torch.Generator]
    ) -> tuple[T, Callable[[], None]]:
        """Run the function's Python but none of its kernels. Returns its outputs and the replay."""
        # The outer stream is put back even if ending the capture raises.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            for generator in generators:
                graph.register_generator_state(generator)
            with torch.cuda.graph(graph, stream=self._stream):
                return function(), graph.replay


class CudaReplay(Replay):
    """Replays one method, whose arguments and outputs are the same tensors in every call.

    A replay skips the Python, so a task's step counter must be its `clock`: there is one graph for
    each clock that a call starts at, and the clock is then set to where that call left it.
    """

    def __init__(
        self,
        what: str,
        generators: Sequence[torch.Generator],
        recorder: CudaRecorder,
        *,
        own_code: bool,
        task: Any = None,
    ) -> None:
        self._what, self._generators, self._own_code = what, generators, own_code
        self._recorder, self._task, self._dependencies = recorder, task, list[Any]()
        self._warm: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[Any, Callable[[], None], Hashable]] = {}
        self.failed = False

    def __call__(self, method: Any, *parts: object) -> Any:
        try:
            found = dependencies(method, parts, self._own_code)
        except NotReplayable:
            return method
        if found != self._dependencies:
            self._dependencies, self._warm, self.graphs = found, set(), {}
        return method if self.failed else lambda *given: self._run(partial(method, *given))

    def _run(self, function: Callable[[], Any]) -> Any:
        clock = self._clock()
        if clock not in self._warm:
            self._warm.add(clock)
            before = self._task_tensors()
            outputs, problem = self._recorder.warm_up(function)
            if moved := [k for k, x in self._task_tensors().items() if before.get(k) is not x]:
                problem = f"the task replaces its {moved[0]}, which it must change in place."
            if problem:
                self._give_up(problem)
            return outputs
        if clock not in self.graphs:
            try:
                outputs, replay = self._recorder.record(function, self._generators)
            except RuntimeError as error:
                cause = error.__context__ or error  # ending a broken capture raises once more
                self._give_up(str(cause).partition("\n")[0])
                self._set_clock(clock)
                return function()
            self.graphs[clock] = outputs, replay, self._clock()
        outputs, replay, end = self.graphs[clock]
        replay()
        self._set_clock(end)
        return outputs

    def _give_up(self, why: str) -> None:
        warn_eager(self._what, why)
        self.failed = True

    def _task_tensors(self) -> dict[str, torch.Tensor]:
        attributes = getattr(self._task, "__dict__", {})
        return {k: x for k, x in named_leaves(attributes).items() if isinstance(x, torch.Tensor)}

    def _clock(self) -> Hashable:
        return None if self._task is None else self._task.clock

    def _set_clock(self, clock: Hashable) -> None:
        if self._task is not None:
            self._task.clock = clock


def warn_eager(what: str, why: str) -> None:
    warnings.warn(f"{what} runs without a CUDA graph: {why}", MappoWarning, stacklevel=3)
