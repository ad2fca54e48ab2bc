"""From a recording to calls that are bound to memory of their own."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from math import ceil
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mappo.replay.interpreter import Step, from_python
from mappo.replay.recording import FILLS, Call, Place, Recording, swap, tensors

ALIGNMENT = 64  # as torch's allocator has it; a product's rounding can depend on it


def bind(recording: Recording, scratch: UntypedStorage) -> tuple[list[Step], list[Tensor]]:
    """The steps to take in turn, and the tensors that then hold the outputs.

    What is neither an output nor a constant lives in `scratch`, which grows as needed.
    """
    kept = {place.buffer for place in recording.outputs}
    calls = recording.needed()
    writers = Counter(buffer for call in calls for buffer in call.writes)
    constants, steps = list[Call](), list[Call]()
    for call in calls:
        fixed = call.name in FILLS and call.results and writers[call.results[0].buffer] == 1
        (constants if fixed else steps).append(call)
    kept |= {call.results[0].buffer for call in constants}
    own = {buffer: UntypedStorage(recording.sizes[buffer]) for buffer in kept} | recording.outside
    starts, size = _lay_out([(c.reads | c.writes) - own.keys() for c in steps], recording.sizes)
    if size > scratch.nbytes():
        scratch.resize_(0).resize_(size)  # from nothing, so that nothing is copied

    def tensor(place: Place) -> Tensor:
        storage = own.get(place.buffer, scratch)
        offset = place.offset + starts.get(place.buffer, 0) // place.dtype.itemsize
        blank = torch.empty(0, dtype=place.dtype, device="cpu")
        return blank.set_(storage, offset, place.shape, place.strides)

    with torch.inference_mode():  # whose tensors spare each call autograd's bookkeeping
        operand = cache(tensor)
        from_python([_step(call, operand) for call in constants])()
        bound = [_step(call, operand) for call in steps]
    return bound, [tensor(place) for place in recording.outputs]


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


def _step(call: Call, tensor: Callable[[Place], Tensor]) -> Step:
    arguments = {name: swap(tensor, x) for name, x in call.arguments.items()}
    results = swap(tensor, call.results)
    if call.name in ("clone", "_to_copy"):
        copy = {"self": results[0], "src": arguments["self"], "non_blocking": False}
        return Step(torch.ops.aten.copy_.default, copy)
    for declared in call.operation._schema.arguments:
        number = arguments[declared.name]
        if str(declared.type) == "Tensor" and not isinstance(number, Tensor):  # as in `x * 2`
            dtype = torch.result_type(next(tensors([*arguments.values()]), number), number)
            arguments[declared.name] = torch.tensor(number, dtype=dtype, device="cpu")
    variant, names = _writing_variant(call.operation)
    if not (results and names) or any(result is None for result in results):
        return Step(call.operation, arguments, results)
    return Step(variant, arguments | dict(zip(names, results, strict=True)))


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
