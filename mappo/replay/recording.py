"""Noting the kernel calls of a function, and the memory that each reads and writes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

# These take no more than a shape from their inputs.
FILLS = {
    *("scalar_tensor", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
    *("full", "full_like", "new_full", "arange", "eye"),
}
_EMPTIES = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_NO_KERNEL = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),  # views that are not marked so
    *("promote_types", "result_type", "is_same_size"),
}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Place:
    """A tensor without its values."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Call:
    operation: Any  # an overload in `torch.ops.aten`
    arguments: dict[str, Any]  # all that it declares, with a `Place` for each tensor
    results: list[Place]  # those that it makes; none if it works in place
    reads: set[int]
    writes: set[int]

    @property
    def name(self) -> str:
        return str(self.operation.overloadpacket.__name__)


class Recording(TorchDispatchMode):
    """Views leave no call, since a tape's memory never moves."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.sizes: list[int] = []  # of each buffer, in bytes
        self.outside: dict[int, UntypedStorage] = {}  # the buffers that were there before
        self.outputs: list[Place] = []
        self.problem: str | None = None  # why these calls cannot be repeated
        # Not a WeakKeyDictionary: a Ctrl-C that falls into one of its callbacks is lost.
        self._buffers: dict[int, tuple[ref[UntypedStorage], int]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler, which takes a second

    def place(self, x: Tensor, new: bool = False) -> Place:
        storage = x.untyped_storage()
        known, buffer = self._buffers.get(id(storage), (None, 0))
        if known is None or known() is not storage:
            buffer = len(self.sizes)
            self._buffers[id(storage)] = ref(storage), buffer
            self.sizes.append(0)
            if not new:
                self.outside[buffer] = storage
        self.sizes[buffer] = storage.nbytes()
        return Place(buffer, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name, tags = kwargs or {}, operation.overloadpacket.__name__, operation.tags
        result = operation(*args, **kwargs)
        if operation.namespace != "aten" or name == "lift_fresh" or _READS_VALUES & {*tags}:
            self.problem = f"it calls {operation}, which a tape cannot repeat."
        elif name in _EMPTIES:
            self.place(result, new=True)
        elif not (operation.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in tags):
            self._note(operation, args, kwargs, result)
        return result

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        declared = operation._schema.arguments
        given = dict(zip((a.name for a in declared), args, strict=False)) | kwargs
        arguments = {a.name: swap(self.place, given.get(a.name, a.default_value)) for a in declared}
        changed = [arguments[a.name] for a in declared if a.alias_info and a.alias_info.is_write]
        made = [] if changed else result if isinstance(result, tuple) else [result]
        if not all(x is None or isinstance(x, Tensor) for x in made):
            self.problem = f"it calls {operation}, which a tape cannot repeat."
        results = swap(lambda x: self.place(x, new=True), made)
        read = [] if operation.overloadpacket.__name__ in FILLS else [*arguments.values()]
        reads, writes = ({x.buffer for x in tensors(xs)} for xs in (read, [changed, results]))
        self.calls.append(Call(operation, arguments, results, reads, writes))

    def repeats(self, other: "Recording") -> bool:
        facts = [(x.calls, x.outside, x.outputs, x.problem) for x in (self, other)]
        return facts[0] == facts[1]

    def needed(self) -> list[Call]:
        """The calls that reach an output, memory outside, or a random stream."""
        wanted, calls = {place.buffer for place in self.outputs} | set(self.outside), []
        for call in reversed(self.calls):
            if call.writes & wanted or torch.Tag.nondeterministic_seeded in call.operation.tags:
                wanted |= call.reads
                calls.append(call)
        return calls[::-1]


def swap(function: Callable[[Any], Any], argument: Any) -> Any:
    """An argument with each of its tensors or places mapped."""
    if isinstance(argument, list | tuple):
        return [swap(function, x) for x in argument]
    return function(argument) if isinstance(argument, Tensor | Place) else argument


def tensors(argument: Any) -> Iterator[Any]:
    """The tensors or places in an argument or a result."""
    if isinstance(argument, list | tuple):
        for x in argument:
            yield from tensors(x)
    elif isinstance(argument, Tensor | Place):
        yield argument
