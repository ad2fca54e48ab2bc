"""The fast path on a GPU: a function is recorded once as a CUDA graph, and then replayed.

Networks this small are bound by kernel launches, and a replay launches them all in one call. The
function must keep what lasts in tensors that it changes in place, and never read one back.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch

from mappo.errors import MappoWarning

T = TypeVar("T")


class CudaRecorder:
    def warm_up(self, function: Callable[[], T]) -> T:
        """A real call, on a side stream as capture wants, in which libraries set themselves up."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = function()
        torch.cuda.synchronize()
        return result

    def record(
        self, function: Callable[[], T], generators: Sequence[torch.Generator]
    ) -> tuple[T, Callable[[], None]]:
        """Run the function's Python but none of its kernels. Returns its outputs and the replay."""
        graph = torch.cuda.CUDAGraph()
        for generator in generators:
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph):
            return function(), graph.replay


class Replayed(Generic[T]):
    """Calls like `function`. Its outputs are the same tensors each time, with new values.

    A replay skips the Python, so a task's step counter must be its `clock`: there is one graph for
    each clock that a call starts at, and the clock is then set to where that call left it.
    """

    def __init__(
        self,
        what: str,
        function: Callable[[], T],
        generators: Sequence[torch.Generator],
        recorder: CudaRecorder,
        task: Any = None,
    ) -> None:
        self._what, self._function, self._generators = what, function, generators
        self._recorder, self._task = recorder, task
        self._warm: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[T, Callable[[], None], Hashable]] = {}
        self.failed = False

    def __call__(self) -> T:
        if self.failed:
            return self._function()
        clock = self._clock()
        if clock not in self._warm:
            self._warm.add(clock)
            return self._recorder.warm_up(self._function)
        if clock not in self.graphs:
            try:
                outputs, replay = self._recorder.record(self._function, self._generators)
            except RuntimeError as error:
                cause = error.__context__ or error  # ending a broken capture raises once more
                warn_eager(self._what, str(cause).partition("\n")[0])
                self.failed = True
                self._set_clock(clock)
                return self._function()
            self.graphs[clock] = outputs, replay, self._clock()
        outputs, replay, end = self.graphs[clock]
        replay()
        self._set_clock(end)
        return outputs

    def _clock(self) -> Hashable:
        return None if self._task is None else self._task.clock

    def _set_clock(self, clock: Hashable) -> None:
        if self._task is not None:
            self._task.clock = clock


def warn_eager(what: str, why: str) -> None:
    warnings.warn(f"{what} runs without a CUDA graph: {why}", MappoWarning, stacklevel=3)
