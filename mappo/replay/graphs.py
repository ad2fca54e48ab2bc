"""Replay on a GPU: a function is captured as a CUDA graph, proved against its Python, and replayed.

Networks this small are bound by kernel launches, and a replay launches them all in one call. It
repeats the same kernels on the same memory and skips all Python, so the function must keep what
lasts in tensors that it changes in place, and never read one back.
"""

import os
import traceback
import warnings
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

import torch

from mappo.algorithm.execution import Replay
from mappo.errors import MappoWarning
from mappo.replay.cuda_recorder import CudaRecorder
from mappo.replay.guards import NotReplayable, dependencies
from mappo.replay.recording import Recording
from mappo.replay.snapshot import Snapshot, agree, named_generators, written_tensors
from mappo.trees import tree_items, tree_map

PROVE_EVERY = 500  # calls
MOST_RESTARTS = 4  # in a row, before the user is told that no proof gets to its end
_IN_PLACE = "Keep what lasts between steps in tensors on the GPU, and change them in place."


class Watching(Recording):
    """A graph can hold a plain number that torch wraps, as in `x[mask] = 0.0`. A tape cannot."""

    def __init__(self) -> None:
        super().__init__([], most_calls=inf)
        self.numbers: list[str] = []

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operation.overloadpacket.__name__ == "lift_fresh" and result.is_cpu and not result.ndim:
            self.identify(result, new=True)
            return self.numbers.append(repr(result.item()))
        if isinstance(result, tuple):  # attention on a GPU also returns the lengths of its inputs
            result = tuple(None if isinstance(x, int) else x for x in result)
        try:
            super()._note(operation, args, kwargs, result)
        except ValueError as error:
            inner = (os.path.dirname(torch.__file__), os.path.dirname(__file__))
            line = [x for x in traceback.extract_stack() if not x.filename.startswith(inner)][-1]
            raise ValueError(f"{error}, at {line.filename}:{line.lineno}") from None


class CudaReplay(Replay):
    """Replays one method, whose arguments and outputs are the same tensors in every call.

    The first call runs as written, the second is watched, and the third is watched and proved.
    Whatever the proof finds, each call has the effect of one eager call.
    """

    def __init__(
        self,
        recorder: CudaRecorder,
        device: torch.device,
        what: str,
        *,
        own_code: bool,
        compiled: bool = False,
        skipped: Collection[tuple[int, str]] = (),
        promised: object = None,  # both as in `dependencies`
    ) -> None:
        self._what, self._recorder, self._device, self._promised = what, recorder, device, promised
        self._own_code, self._compiled, self._skipped = own_code, compiled, skipped
        self._dependencies: list[Any] = []
        self.failed = self._warned = False
        self.replays = self._restarts = 0  # the latter since the last replay
        self._start_over()

    def __call__(self, method: Any, *parts: object) -> Any:
        if self.failed:
            return method
        try:
            found = dependencies(method, parts, self._own_code, self._skipped, self._promised)
        except NotReplayable as why:
            self._warn(f"{why}.")
            return method
        if found != self._dependencies:
            self._dependencies = found
            self._start_over("an attribute of the task or of a model")
        return lambda *given: self._run(partial(method, *given))

    def forget(self) -> None:
        """Something has changed that the dependencies do not show."""
        self._dependencies = []

    def _start_over(self, changed: str | None = None) -> None:
        self._calls, self._restarts = 0, self._restarts + 1
        self._watched: Watching | None = None
        self._graph: tuple[Any, Callable[[], None]] | None = None  # its outputs and its replay
        if self._restarts > MOST_RESTARTS:
            self._warn(f"{changed} changes in Python in every update. {_IN_PLACE}")

    def _run(self, function: Callable[[], Any]) -> Any:
        if self._calls == PROVE_EVERY:
            self._start_over()
        self._calls += 1
        if self._graph:
            outputs, replay = self._graph
            replay()
            self.replays, self._restarts = self.replays + 1, 0
            return outputs
        if self._calls == 1:  # in which layers and optimisers may still make their tensors
            outputs = function()
        elif self._watched is None:
            self._watched, outputs = self._watch(function)
        else:
            outputs = self._prove(function, self._watched)
        return outputs

    def _watch(self, function: Callable[[], Any]) -> tuple[Watching, Any]:
        """An eager call, with a note of its kernels. Gives up if no graph could stand for it."""
        stance = torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()
        with stance, Watching() as recording:
            outputs = function()
        recording.finish(outputs)
        if recording.problem:
            self._give_up(f"{recording.problem}.")
        elif any(x.device.type != self._device.type for x in recording.outside.values()):
            self._give_up(f"it uses a tensor that is on the CPU. {_IN_PLACE}")
        return recording, outputs

    def _prove(self, function: Callable[[], Any], watched: Watching) -> Any:
        """Run the Python and a new graph from one state. Keep the graph if they end in one too."""
        generators = named_generators(watched)
        snapshot = partial(
            Snapshot, written_tensors(watched), [*generators, self._default_stream()]
        )
        start = snapshot()
        recording, outputs = self._watch(function)
        if not (
            self.failed or (recording.repeats(watched) and recording.numbers == watched.numbers)
        ):
            self._give_up(
                "it does not run the same kernels on the same memory each time, as when a tensor "
                f"is replaced by a new one or a number changes. {_IN_PLACE}"
            )
        if self.failed:
            return outputs

        # All that a call changes is in the snapshot, so the call can now be taken back.
        start.restore()
        outputs, wait = self._recorder.warm_up(function)
        if wait:
            self._give_up(wait)
            return outputs
        outputs, end = tree_map(torch.clone, outputs), snapshot()
        try:
            captured, replay = self._graph = self._recorder.record(function, generators)
            for _ in range(2):  # what is trusted is a replay that follows another
                start.restore()
                replay()
            pairs = zip(tree_items(captured), tree_items(outputs), strict=True)
            if not (end.is_reached_from(start) and all(agree(x[1], y[1]) for x, y in pairs)):
                self._give_up("a replay and an eager call from the same state gave other results.")
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a broken capture raises once more
            self._give_up(str(cause).partition("\n")[0])
        end.restore()
        return outputs

    def _default_stream(self) -> torch.Generator:
        on_cpu = self._device.type == "cpu"
        return (
            torch.default_generator if on_cpu else torch.cuda.default_generators[self._device.index]
        )

    def _give_up(self, why: str) -> None:
        self.failed, self._graph, self._watched = True, None, None
        warn_eager(self._what, why)

    def _warn(self, why: str) -> None:
        """Of a cause that may pass."""
        if not self._warned:
            self._warned = True
            warn_eager(self._what, why)


def warn_eager(what: str, why: str) -> None:
    warnings.warn(f"{what} runs without a CUDA graph: {why}", MappoWarning, stacklevel=3)
