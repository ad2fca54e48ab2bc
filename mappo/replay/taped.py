"""A function behind its tape: when to record, when to replay, and when to give up."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from mappo.errors import MappoWarning
from mappo.replay.interpreter import program
from mappo.replay.playback import bind
from mappo.replay.purity import fingerprint
from mappo.replay.recording import Recording
from mappo.trees import tree_items, tree_map

T = TypeVar("T")

CHECK_EVERY = 500  # rounds between two runs of the Python, to see that it still makes these calls
MOST_TAPES = 8  # of one function; arguments of further kinds go to the function itself
ROUNDS_TO_PAY = 20  # after about this many, tapes have saved the time that recording them took
MOST_RETAKES = 4  # of tapes that were dropped sooner
_RECORDING = threading.Lock()  # torch notes in globals that a dispatch mode is on


class Tapes:
    """The taped functions that run some models. They replay only while `on`."""

    def __init__(self, models: Iterable[nn.Module], wanted: bool = True) -> None:
        self._models, self._wanted = list(models), wanted
        self._fingerprint: object = None
        self._functions: list[Taped[Any]] = []
        self._scratch: dict[Hashable, UntypedStorage] = {}
        self.on, self.round, self._retakes = False, 0, 0

    def __call__(self, function: Callable[..., T], lane: Hashable = 0) -> Callable[..., T]:
        """The functions of a lane share their scratch memory, so only one may run at a time."""
        scratch = self._scratch.setdefault(lane, UntypedStorage(0))
        self._functions.append(Taped(function, self, scratch))
        return self._functions[-1]

    def review(self, *settings: object) -> bool:
        """Call before each round of work, as a model or one of `settings` may have been changed."""
        marks = fingerprint(self._models) if self._wanted else None
        found = None if marks is None else (marks, settings)
        if found != self._fingerprint:
            self._retakes += 0 < self.round < ROUNDS_TO_PAY
            self._fingerprint, self.round = found, 0
            for function in self._functions:
                function.tapes.clear()
        self.on, self.round = found is not None, self.round + 1
        if self._retakes > MOST_RETAKES:
            self.give_up("the models change every few updates.")
        return self.on

    def give_up(self, why: str) -> None:
        if self._wanted:
            self.on = self._wanted = False
            message = f"Training goes on without a CPU tape, and so more slowly: {why}"
            warnings.warn(f"{message} Set cpu_tapes=false to hide this.", MappoWarning, 2)


@dataclass
class Tape:
    arguments: tuple[Any, ...]  # copies, which each call writes to
    inputs: list[Tensor]  # their tensors
    recording: Recording
    run: Callable[[], None]
    outputs: Any
    next_check: int = 0


class Taped(Generic[T]):
    """Calls like `function`. Its outputs are the same tensors each time, with new values.

    Tensors that the function reaches in another way than as arguments must stay where they are.
    There is a tape for each combination of the arguments' shapes and plain values.
    """

    def __init__(self, function: Callable[..., T], owner: Tapes, scratch: UntypedStorage) -> None:
        self._function, self._owner, self._scratch = function, owner, scratch
        self.tapes: dict[Hashable, Tape] = {}

    def __call__(self, *arguments: Any) -> T:
        if not self._owner.on:
            return self._function(*arguments)
        inputs: list[Tensor] = []
        kind = _kind(arguments, inputs)
        tape = self.tapes.get(kind)
        if tape is None:
            full = len(self.tapes) >= MOST_TAPES
            return self._function(*arguments) if full else self._make(kind, arguments)
        with torch.inference_mode():
            if inputs:
                torch._foreach_copy_(tape.inputs, inputs)
            if self._owner.round < tape.next_check:
                tape.run()
                return tape.outputs
        return self._check(tape)

    def _make(self, kind: Hashable, arguments: tuple[Any, ...]) -> T:
        arguments = _each_tensor(_plain_copy, arguments)
        recording, result = self._record(arguments)
        if recording.problem:
            self._owner.give_up(recording.problem)
            return result
        steps, tensors = bind(recording, self._scratch)
        found = iter(tensors)
        outputs = _each_tensor(lambda _: next(found), result)
        self.tapes[kind] = tape = Tape(
            arguments, _tensors(arguments), recording, program(steps), outputs
        )
        tape.next_check = self._owner.round + 1
        return _written(outputs, result)

    def _check(self, tape: Tape) -> T:
        recording, result = self._record(tape.arguments)
        if not recording.repeats(tape.recording):
            self._owner.give_up("the code does not make the same calls in every update.")
            return result
        tape.next_check = self._owner.round + CHECK_EVERY
        return _written(tape.outputs, result)

    def _record(self, arguments: tuple[Any, ...]) -> tuple[Recording, T]:
        with _RECORDING, Recording() as recording:
            result = self._function(*arguments)
        recording.outputs = [recording.place(x) for x in _tensors(result)]
        return recording, result


def _kind(tree: Any, tensors: list[Tensor]) -> Hashable:
    """What tells one tape from another. The tree's tensors are added to `tensors`."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return tree.shape, tree.dtype
    if isinstance(tree, tuple):
        return tuple([_kind(x, tensors) for x in tree])
    if hasattr(tree, "__dataclass_fields__"):
        tree = vars(tree)
    if isinstance(tree, dict):
        return tuple([(key, _kind(x, tensors)) for key, x in tree.items()])
    return tree


def _tensors(tree: Any) -> list[Tensor]:
    return [x for _, x in tree_items(tree) if isinstance(x, Tensor)]


def _plain_copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _each_tensor(function: Callable[[Tensor], Tensor], tree: T) -> T:
    return tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


def _written(outputs: T, result: T) -> T:
    """`outputs` with the values of `result`, as a replay would have left them."""
    for ours, made in zip(_tensors(outputs), _tensors(result), strict=True):
        if ours.untyped_storage() is not made.untyped_storage():
            ours.untyped_storage().copy_(made.untyped_storage())
    return outputs
