"""From a recording to calls that are bound to memory of their own."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mappo.algorithm.tapes.recording import FILLS, Call, Place, Recording, swap, tensors

ALIGNMENT = 64  # as torch's allocator has it; a product's rounding can depend on it

# Where `torch.NAME` or `Tensor.NAME` takes aten's own arguments, it is twice as quick to call.
_FUNCTIONS = {
    *("abs", "add", "addcmul", "addmm", "baddbmm", "bitwise_and", "bitwise_not", "bmm", "cat"),
    *("clamp", "div", "dot", "exp", "gather", "gt", "index_select", "le", "lerp", "mm", "mul"),
    *("neg", "stack", "sub", "where", "_log_softmax", "_softmax"),
}
_METHODS = {
    *("add_", "addcmul_", "addmm_", "clamp_", "copy_", "div_", "log_", "mul_", "neg_", "relu_"),
    *("scatter_add_", "sigmoid_", "sub_", "uniform_", "zero_"),
}


def bind(
    recording: Recording, outputs: list[Place], scratch: UntypedStorage
) -> tuple[list[Callable[[], Any]], list[Tensor]]:
    """The steps to take in turn, and the tensors that then hold the outputs.

    What is neither an output nor a constant lives in `scratch`, which grows as needed.
    """
    kept = {place.buffer for place in outputs}
    calls = recording.needed(kept)
    writers = Counter(buffer for call in calls for buffer in call.writes)
    constants, steps = list[Call](), list[Call]()
    for call in calls:
        fixed = call.name in FILLS and call.results and writers[call.results[0].buffer] == 1
        (constants if fixed else steps).append(call)
    kept |= {call.results[0].buffer for call in constants}
    own = {buffer: UntypedStorage(recording.sizes[buffer]) for buffer in kept} | recording.outside
    starts, size = _lay_out([(c.reads | c.writes) - own.keys() for c in steps], recording.sizes)
    scratch.resize_(max(size, scratch.nbytes()))

    def tensor(place: Place) -> Tensor:
        storage = own.get(place.buffer, scratch)
        offset = place.offset + starts.get(place.buffer, 0) // place.dtype.itemsize
        blank = torch.empty(0, dtype=place.dtype, device="cpu")
        return blank.set_(storage, offset, place.shape, place.strides)

    with torch.inference_mode():  # whose tensors spare each call autograd's bookkeeping
        operand = cache(tensor)
        for call in constants:
            _step(call, operand)()
        bound = [_step(call, operand) for call in steps]
    return bound, [tensor(place) for place in outputs]


def _lay_out(used: list[set[int]], sizes: list[int]) -> tuple[dict[int, int], int]:
    """Where each buffer starts, and the bytes in all. One that is done with is written over."""
    last = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
    starts: dict[int, int] = {}
    taken: list[tuple[int, int, int]] = []  # start, end and last step, by start
    size = 0
    for step, buffers in enumerate(used):
        taken = [span for span in taken if span[2] >= step]
        for buffer in sorted(buffers - starts.keys()):
            start, length = 0, ceil(sizes[buffer] / ALIGNMENT) * ALIGNMENT
            for other_start, other_end, _ in taken:
                if other_start - start >= length:
                    break
                start = max(start, other_end)
            starts[buffer], size = start, max(size, start + length)
            taken = sorted([*taken, (start, start + length, last[buffer])])
    return starts, size


def _step(call: Call, tensor: Callable[[Place], Tensor]) -> Callable[[], Any]:
    operation, name = call.operation, call.name
    args, results = swap(tensor, call.args), swap(tensor, call.results)
    kwargs = {key: swap(tensor, x) for key, x in call.kwargs.items()}
    if name in ("clone", "_to_copy"):
        return partial(results[0].copy_, args[0])
    if results:
        variant, names = _writing_variant(operation)
        if len(names) != len(results):
            return lambda: torch._foreach_copy_(results, [*tensors(operation(*args, **kwargs))])
        operation, kwargs = variant, kwargs | dict(zip(names, results, strict=True))
    if name in _FUNCTIONS:
        return partial(getattr(torch, name), *args, **kwargs)
    return partial(getattr(Tensor, name) if name in _METHODS else operation, *args, **kwargs)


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
