"""Replay on a CPU: when to record a function's kernel calls, when to play them, when to give up.

Networks this small spend as long in Python, autograd and allocation as in arithmetic, and a tape
has none of those. It calls the same kernels on the same layouts, so it gives the same bits.
"""

import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from mappo.errors import MappoWarning
from mappo.replay.guards import NotReplayable, dependencies
from mappo.replay.playback import Playback, copies
from mappo.replay.recording import Recording, alias
from mappo.trees import tree_items, tree_map

CHECK_EVERY = 500  # updates between two runs of the Python, to see that it still makes these calls
MOST_TAPES = 16  # of one function, which needs one for each set of shapes that it is called with
# Recording takes as long as dozens of plain calls. So only so many kernel calls are recorded at
# once, per run and per function, and beyond that only the functions that are called often.
FREE_KERNEL_CALLS, FREE_PER_TAPE, OFTEN = 8000, 3000, 200
_RECORDING = threading.Lock()  # torch notes in globals that a dispatch mode is on


class Tapes:
    """The taped functions of one run."""

    def __init__(self, own_code: bool) -> None:
        self.own_code, self.free_kernel_calls = own_code, FREE_KERNEL_CALLS
        self.scratch: dict[int, UntypedStorage] = defaultdict(
            partial(UntypedStorage, 0)
        )  # by thread
        self.caches: set[tuple[int, str]] = set()  # attributes that a model sets itself
        self.recording = False
        self._functions: dict[Callable[..., Any], Taped] = {}

    def taped(self, method: Callable[..., Any], parts: Sequence[object]) -> Callable[..., Any]:
        """`method` behind its tapes, which are dropped if anything that it depends on changed."""
        if self.recording:  # the caller is being recorded, with all that it calls
            return method
        try:
            found = dependencies(method, parts, self.own_code, self.caches)
        except NotReplayable:
            return method
        taped = self._functions.get(method)
        if taped is None or (found != taped.dependencies and not taped.failed):
            taped = self._functions[method] = Taped(method, parts, found, self)
        taped.begin_update()
        return method if taped.failed else taped


class Tape:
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
        self.updates, self.failed = 0, False
        self._tapes: dict[Hashable, Tape] = {}
        self._calls = Counter[Hashable]()

    def begin_update(self) -> None:
        self.updates += 1
        self._known: dict[int, tuple[Any, Hashable, list[Tensor]]] = {}  # arguments, by id

    def __call__(self, *arguments: Any) -> Any:
        each = [_shapes(x) for x in arguments]
        shapes, tensors = tuple(x[0] for x in each), [y for x in each for y in x[1]]
        try:
            if tape := self._playable(shapes):
                return self._playback(tape, 0)(tensors)
        except Exception as error:
            self._give_up(f"torch refuses the tape ({error!r:.100})")
        self._calls[shapes] += 1
        often = self._calls[shapes] > OFTEN
        free = min(self._owner.free_kernel_calls, FREE_PER_TAPE) * (self._calls[shapes] == 1)
        if not self.failed and shapes in self._tapes:
            return self._check(self._tapes[shapes], arguments)
        if self.failed or len(self._tapes) >= MOST_TAPES or not (often or free > 0):
            return copies(self._method(*arguments))
        recording, result = self._record(arguments, inf if often else free)
        self._owner.free_kernel_calls -= free if recording.too_long else len(recording.calls)
        if recording.problem:
            self._give_up(recording.problem)
        elif not recording.too_long:
            self._tapes[shapes] = Tape(recording, self.updates + 1)
        return result

    def for_threads(
        self, arguments: tuple[Any, ...], threads: int
    ) -> tuple[Tape, list[Tensor]] | None:
        """This call's tape, with a playback for each thread, if it is ready to be played."""
        for x in arguments:  # most, such as the batch, come again in every job of the update
            if id(x) not in self._known:
                self._known[id(x)] = (x, *_shapes(x))
        known = [self._known[id(x)] for x in arguments]
        shapes, tensors = tuple(x[1] for x in known), [y for x in known for y in x[2]]
        try:
            if tape := self._playable(shapes):
                for thread in range(threads):
                    self._playback(tape, thread)
                return tape, tensors
        except Exception as error:
            self._give_up(f"torch refuses the tape ({error!r:.100})")
        return None

    def _playable(self, shapes: Hashable) -> Tape | None:
        tape = self._tapes.get(shapes)
        return tape if tape and self.updates < tape.next_check else None

    def _playback(self, tape: Tape, thread: int) -> Playback:
        if thread not in tape.playbacks:
            tape.playbacks[thread] = Playback(tape.recording, self._owner.scratch[thread])
        return tape.playbacks[thread]

    def _check(self, tape: Tape, arguments: tuple[Any, ...]) -> Any:
        recording, result = self._record(arguments, inf)
        tape.next_check = self.updates + CHECK_EVERY
        if not recording.repeats(tape.recording):
            self._give_up("it does not make the same calls in every update")
        elif not tape.writes:  # so playing it once more does no harm
            try:
                played = self._playback(tape, 0)(_shapes(arguments)[1])
                pairs = zip(_shapes(played)[1], _shapes(result)[1], strict=True)
                if not all(torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in pairs):
                    self._give_up("it works on tensors in ways that a tape cannot see")
            except Exception as error:
                self._give_up(f"torch refuses the tape ({error!r:.100})")
        return result

    def _record(self, arguments: tuple[Any, ...], most_calls: float) -> tuple[Recording, Any]:
        arguments = tree_map(lambda x: alias(x) if isinstance(x, Tensor) else x, arguments)
        owner, before = self._owner, self._attributes()
        with _RECORDING, Recording(_shapes(arguments)[1], most_calls) as recording:
            owner.recording = True
            try:
                result = self._method(*arguments)
            finally:
                owner.recording = False
        recording.finish(result)
        caches = {k for k, x in self._attributes().items() if x is not before.get(k, self)}
        if caches - owner.caches:
            owner.caches |= caches  # the check finds out if they matter
            self.dependencies = dependencies(
                self._method, self._parts, owner.own_code, owner.caches
            )
        return recording, copies(result)

    def _attributes(self) -> dict[tuple[int, str], Any]:
        owners = [
            y for x in self._parts for y in (x.modules() if isinstance(x, nn.Module) else [x])
        ]
        return {(id(x), name): value for x in owners for name, value in vars(x).items()}

    def _give_up(self, why: str) -> None:
        self.failed, self._tapes = True, {}
        warnings.warn(
            f"Training goes on without a CPU tape for {self._method.__qualname__}, and so more "
            f"slowly: {why}. Set replay=off to hide this.",
            MappoWarning,
            stacklevel=2,
        )


def _shapes(arguments: Any) -> tuple[Hashable, list[Tensor]]:
    """What tells one tape of a function from another, and the tensors among the arguments."""
    shapes, tensors = [], []
    for path, x in tree_items(arguments):
        if isinstance(x, Tensor):
            tensors.append(x)
            x = x.shape, x.stride(), x.dtype
        shapes.append((path, x))
    return tuple(shapes), tensors
