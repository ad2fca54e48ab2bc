"""Replay on a CPU: when to record a function's kernel calls, when to play them, when to give up.

Networks this small spend as long in Python, autograd and allocation as in arithmetic, and a tape
has none of those. It calls the same kernels on the same layouts, so it gives the same bits.
"""

import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from mappo.errors import MappoWarning
from mappo.replay.guards import NotReplayable, dependencies
from mappo.replay.playback import Playback, copies
from mappo.replay.recording import Recording, alias
from mappo.trees import tree_items, tree_map

CHECK_EVERY = 500  # updates between two runs of the Python, to see that it still makes these calls
MOST_TAPES = 16  # of one function, which needs one for each set of shapes that it is called with
# Recording takes as long as dozens of plain calls, so it must not swamp the start of a run.
FREE_KERNEL_CALLS = 8000  # a run records this many kernel calls when it first meets them,
FREE_PER_TAPE = 3000  # but no more than this for one function.
OFTEN = 200  # Any other function is recorded, whatever its length, after this many calls.
FEWEST_UPDATES = 5  # a shorter run records nothing at once, as the first two run the Python anyway
_close = partial(torch.allclose, rtol=1e-4, atol=1e-6, equal_nan=True)
RECORDING = threading.Lock()  # torch notes in globals that a dispatch mode is on


class Tapes:
    """The taped functions of one run."""

    def __init__(self, own_code: bool, updates: float = inf) -> None:
        self.own_code, self.recording = own_code, False
        self.free_kernel_calls = FREE_KERNEL_CALLS if updates >= FEWEST_UPDATES else 0
        self.scratch = defaultdict[int, UntypedStorage](lambda: UntypedStorage(0))  # by thread
        self.caches: set[tuple[int, str]] = set()  # attributes that the recorded code sets itself
        self._functions: dict[Callable[..., Any], Taped] = {}

    def taped(
        self,
        method: Callable[..., Any],
        parts: Sequence[object],
        ignored: Set[tuple[int, str]] = frozenset(),
    ) -> Callable[..., Any]:
        """`method` behind its tapes, which are dropped if anything that it depends on changed."""
        if self.recording:  # the caller is being recorded, with all that it calls
            return method
        try:
            found = dependencies(method, parts, self.own_code, self.caches | ignored)
        except NotReplayable:
            return method
        taped = self._functions.get(method)
        if taped is None or (found != taped.dependencies and not taped.failed):
            taped = self._functions[method] = Taped(method, parts, found, self)
        taped.updates, taped.described = taped.updates + 1, {}
        return method if taped.failed else taped


class Tape:
    """One recording, for arguments of one set of shapes."""

    def __init__(self, recording: Recording, next_check: int) -> None:
        self.recording, self.next_check = recording, next_check
        self.playbacks: dict[int, Playback] = {}  # by thread
        # The memory that other tapes can reach too. None stands for arguments and random streams.
        older = dict.fromkeys(range(recording.arguments)) | recording.outside
        self.writes = {older[b] for call in recording.calls for b in call.writes if b in older}
        self.writes |= {None for call in recording.calls if call.draws}
        self.touches = {None, *recording.outside.values()}


class Taped:
    """Calls like the function that it wraps."""

    def __init__(
        self, method: Callable[..., Any], parts: Sequence[object], found: list[Any], owner: Tapes
    ) -> None:
        self._method, self._parts, self.dependencies, self._owner = method, parts, found, owner
        self.updates, self.failed, self._threads = 0, False, 1
        self.described: dict[int, Argument] = {}  # this update's arguments to jobs, by their ids
        self._tapes: dict[Hashable, Tape] = {}
        self._calls = Counter[Hashable]()

    def __call__(self, *arguments: Any) -> Any:
        shapes, tensors = _joined([_describe(x) for x in arguments])
        if tape := self._ready(shapes):
            with self._trying_torch():
                return tape.playbacks[0](tensors)
        if shapes in self._tapes:
            return self._check(shapes, arguments, tensors)

        owner = self._owner
        self._calls[shapes] += 1
        free = min(owner.free_kernel_calls, FREE_PER_TAPE) if self._calls[shapes] == 1 else 0
        most_calls = inf if self._calls[shapes] > OFTEN else free
        if self.failed or most_calls <= 0 or len(self._tapes) >= MOST_TAPES:
            return copies(self._method(*arguments))
        recording, result = self._record(arguments, most_calls)
        owner.free_kernel_calls -= free if recording.too_long else len(recording.calls)
        if recording.problem:
            self._give_up(recording.problem)
        elif not recording.too_long:
            self._tapes[shapes] = Tape(recording, next_check=self.updates + 1)
        return result

    def for_threads(
        self, arguments: Sequence[Any], threads: int
    ) -> tuple[Tape, list[Tensor]] | None:
        """This call's tape and its tensors, if any of so many threads can play it now."""
        for x in arguments:  # most, such as the batch, come again in every job of the update
            if id(x) not in self.described:
                self.described[id(x)] = _describe(x)
        shapes, tensors = _joined([self.described[id(x)] for x in arguments])
        self._threads = threads
        return (tape, tensors) if (tape := self._ready(shapes)) else None

    def _ready(self, shapes: Hashable) -> Tape | None:
        """The tape for these shapes with a playback for each thread, unless its check is due."""
        tape = self._tapes.get(shapes)
        if tape is None or self.updates >= tape.next_check:
            return None
        for thread in range(len(tape.playbacks), self._threads):
            with self._trying_torch():
                tape.playbacks[thread] = Playback(tape.recording, self._owner.scratch[thread])
        return None if self.failed else tape

    def _check(self, shapes: Hashable, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        """Run the Python again, and see that the tape still stands for it."""
        tape, (recording, result) = self._tapes[shapes], self._record(arguments, inf)
        tape.next_check = self.updates + CHECK_EVERY
        if not recording.repeats(tape.recording):
            self._give_up("it does not make the same calls in every update")
        elif self._ready(shapes) and not tape.writes:  # so playing it as well does no harm
            same = True
            with self._trying_torch():
                played, ran = (_describe(x).tensors for x in (tape.playbacks[0](tensors), result))
                same = all(map(_close, played, ran))
            if not same:
                self._give_up("it works on tensors in ways that a tape cannot see")
        return result

    def _record(self, arguments: tuple[Any, ...], most_calls: float) -> tuple[Recording, Any]:
        arguments = tree_map(lambda x: alias(x) if isinstance(x, Tensor) else x, arguments)
        owner, before = self._owner, _attributes(self._parts)
        try:
            owner.recording = True
            with RECORDING, Recording(_describe(arguments).tensors, most_calls) as recording:
                result = self._method(*arguments)
        finally:
            owner.recording = False
        recording.finish(result)
        # An attribute that the code sets itself, such as a kept activation, is no change from
        # outside. If the code also reads it, the check finds that out.
        caches = {k for k, x in _attributes(self._parts).items() if x is not before.get(k, self)}
        if caches - owner.caches:
            caches = owner.caches = owner.caches | caches
            self.dependencies = dependencies(self._method, self._parts, owner.own_code, caches)
        return recording, copies(result)

    @contextmanager
    def _trying_torch(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(f"torch refuses the tape ({error!r:.100})")

    def _give_up(self, why: str) -> None:
        self.failed, self._tapes = True, {}
        message = f"Training goes on without a CPU tape for {self._method.__qualname__}, and so"
        warnings.warn(
            f"{message} more slowly: {why}. Set replay=off to hide this.", MappoWarning, 2
        )


class Argument(NamedTuple):
    value: Any  # kept, so that its id is not used again
    shapes: Hashable  # what tells one tape of a function from another
    tensors: list[Tensor]


def _describe(value: Any) -> Argument:
    items = tree_items(value)
    shapes = [(k, (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x) for k, x in items]
    return Argument(value, tuple(shapes), [x for _, x in items if isinstance(x, Tensor)])


def _joined(arguments: list[Argument]) -> tuple[Hashable, list[Tensor]]:
    return tuple([x.shapes for x in arguments]), [y for x in arguments for y in x.tensors]


def _attributes(parts: Sequence[object]) -> dict[tuple[int, str], Any]:
    owners = [y for x in parts for y in (x.modules() if isinstance(x, nn.Module) else [x])]
    return {(id(x), name): value for x in owners for name, value in vars(x).items()}
