"""A recording, bound to memory so that it can be played."""

from collections import defaultdict
from functools import cache
from math import ceil
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mappo.replay import interpreter
from mappo.replay.interpreter import Step
from mappo.replay.recording import Call, Recording, Window, WindowId
from mappo.trees import tree_map

ALIGNMENT = 64  # as torch's allocator has it; a product's rounding can depend on it
_CONSTANTS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("scalar_tensor", "full", "full_like", "new_full")),  # their value is given
}


class Playback:
    """Its intermediate results lie in `scratch`, so only one that shares it may play at a time."""

    @torch.inference_mode()  # whose tensors spare each call autograd's bookkeeping
    def __init__(self, recording: Recording, scratch: UntypedStorage) -> None:
        starts, size = _lay_out(recording)
        if size > scratch.nbytes():
            scratch.resize_(0).resize_(size)  # from nothing, so that nothing is copied
        windows = list(recording.windows)
        self._addresses: list[int | None] = [None] * recording.arguments
        self._onto_arguments: dict[int, list[tuple[Tensor, Window]]] = defaultdict(list)

        @cache
        def tensor(index: int) -> Tensor:
            window = windows[index]
            x = torch.empty(0, dtype=window.dtype, device="cpu")
            if window.buffer < recording.arguments:
                self._onto_arguments[window.buffer].append((x, window))
                return x
            storage = recording.outside.get(window.buffer, scratch)
            return _point(x, window, storage, starts.get(window.buffer, 0))

        def bound(tree: Any) -> Any:
            return tree_map(lambda x: tensor(x) if isinstance(x, WindowId) else x, tree)

        steps = [_step(x, bound(x.arguments), bound(x.results), windows) for x in recording.calls]
        self._run, self._outputs = interpreter.program(steps), bound(recording.outputs)

    def __call__(self, arguments: list[Tensor]) -> Any:
        """Play on these arguments, which are read where they lie. The outputs are new tensors."""
        if self._onto_arguments:
            self._point_at(arguments)
        self._run()
        return copies(self._outputs)

    def _point_at(self, arguments: list[Tensor]) -> None:
        with torch.inference_mode():
            for index, windows in self._onto_arguments.items():
                x = arguments[index]
                if x.data_ptr() != self._addresses[index]:
                    self._addresses[index] = x.data_ptr()
                    storage, start = x.untyped_storage(), int(x.storage_offset()) * x.itemsize
                    for tensor, window in windows:
                        _point(tensor, window, storage, start)


def copies(tree: Any) -> Any:
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, tree)


def _point(x: Tensor, window: Window, storage: UntypedStorage, start: int) -> Tensor:
    """Make `x` that window onto a buffer that begins at byte `start` of the storage."""
    return x.set_(storage, start // x.itemsize + window.offset, window.shape, window.strides)


def _lay_out(recording: Recording) -> tuple[dict[int, int], int]:
    """Where each new buffer starts, and the bytes in all. A used-up one is written over."""
    older = {*recording.outside, *range(recording.arguments)}
    used = [(call.reads | call.writes) - older for call in recording.calls]
    used.append(recording.returned - older)
    sizes = recording.sizes
    last = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
    starts: dict[int, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # by size
    size, windows = 0, list(recording.windows)
    for step, (call, buffers) in enumerate(zip(recording.calls, used, strict=False)):
        done = {buffer for buffer in buffers if last[buffer] == step}
        if (reused := _overwritable(call, {x for x in done if x in starts}, windows)) is not None:
            done.remove(reused)
            starts[windows[call.results[0]].buffer] = starts[reused]
        for buffer in sorted(x for x in buffers if x not in starts):
            if spare := free[sizes[buffer]]:
                starts[buffer] = spare.pop()
            else:
                starts[buffer] = size
                size += ceil(sizes[buffer] / ALIGNMENT) * ALIGNMENT
        for buffer in done:
            free[sizes[buffer]].append(starts[buffer])
    return starts, size


def _overwritable(call: Call, done: set[int], windows: list[Window]) -> int | None:
    """A buffer that an elementwise call reads last, and can write over while it is in the cache."""
    if torch.Tag.pointwise not in call.operation.tags or len(call.results) != 1:
        return None
    result = windows[call.results[0]]
    inputs = [windows[x] for x in call.arguments.values() if isinstance(x, WindowId)]
    for buffer in sorted(done):
        if {x for x in inputs if x.buffer == buffer} == {result._replace(buffer=buffer)}:
            return buffer
    return None


def _step(call: Call, arguments: dict[str, Any], results: Any, windows: list[Window]) -> Step:
    """The call, changed so that it writes into `results` and allocates nothing."""
    kernel = call.operation.overloadpacket.__name__
    if kernel == "relu":  # whose own writing variant allocates, and then copies
        return Step(torch.ops.aten.clamp_min.out, arguments | {"min": 0, "out": results[0]})
    if kernel in _CONSTANTS:
        value = arguments.get("s", arguments.get("fill_value", _CONSTANTS[kernel]))
        return Step(torch.ops.aten.fill_.Scalar, {"self": results[0], "value": value})
    if kernel in ("clone", "_to_copy"):
        copy = {"self": results[0], "src": arguments["self"], "non_blocking": False}
        return Step(torch.ops.aten.copy_.default, copy)
    if "memory_format" in arguments:  # the results have their layout already
        arguments["memory_format"] = None
    for name in _tensor_arguments(call.operation):
        if not isinstance(number := arguments[name], Tensor):  # as in `x * 2`
            other = next((windows[x] for x in call.arguments.values() if type(x) is WindowId), None)
            like = number if other is None else torch.empty(1, dtype=other.dtype, device="cpu")
            dtype = torch.result_type(like, number)
            arguments[name] = torch.tensor(number, dtype=dtype, device="cpu")
    variant, names = _writing_variant(call.operation)
    if not (results and names) or any(result is None for result in results):
        return Step(call.operation, arguments, results)
    return Step(variant, arguments | dict(zip(names, results, strict=True)))


@cache
def _tensor_arguments(operation: Any) -> list[str]:
    return [a.name for a in operation._schema.arguments if str(a.type) == "Tensor"]


@cache
def _writing_variant(operation: Any) -> tuple[Any, list[str]]:
    """The overload that writes into given tensors, and its names for them, if there is one."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    packet = operation.overloadpacket
    for variant in (getattr(packet, name) for name in packet.overloads()):
        outs = [a for a in variant._schema.arguments if a.is_out]
        single = all(str(a.type) == "Tensor" for a in outs)
        if outs and single and inputs(variant) == inputs(operation):
            return variant, [a.name for a in outs]
    return None, []
