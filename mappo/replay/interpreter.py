"""Making a list of kernel calls in a row, without Python's lock.

Each call from Python takes the lock and gives it back, so two threads would keep putting each other
to sleep. Torch's own graph interpreter makes them all in one call, and compiles nothing. It is
not a public part of torch.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

_core: Any = torch._C


@dataclass(frozen=True)
class Step:
    operation: Any  # an overload in `torch.ops.aten`
    arguments: dict[str, Any]  # all that it declares, in their order
    copies: Sequence[Tensor | None] = ()  # where its results go, if it cannot write them itself


class _Schema(NamedTuple):
    name: str
    text: str
    arguments: dict[str, Any]  # their types
    results: list[Any]


@cache
def _schema(operation: Any) -> _Schema:
    """Torch would build each of these anew for every call on the tape."""
    schema = operation._schema
    arguments = {a.name: a.type for a in schema.arguments}
    return _Schema(schema.name, str(schema), arguments, [x.type for x in schema.returns])


def program(steps: Sequence[Step]) -> Callable[[], None]:
    """A function that takes the steps, in inference mode."""
    graph = _core.Graph()
    # Tensors are inputs, not constants, so that torch assumes nothing about their values.
    tensors: list[Tensor] = []
    packed = graph.addInput().setType(_core.ListType.ofTensors())
    unpack = graph.insertNode(graph.create("prim::ListUnpack", [packed], 0))

    def node(kind: str, inputs: list[Any], types: list[Any]) -> Any:
        made = graph.insertNode(graph.create(kind, inputs, len(types)))
        for output, output_type in zip(made.outputs(), types, strict=True):
            output.setType(output_type)
        return made

    def value(x: Any, declared: Any = None) -> Any:
        if isinstance(x, Tensor):
            tensors.append(x)
            return unpack.addOutput().setType(_core.TensorType.get())
        if not isinstance(x, tuple):
            return graph.insertConstant(x)
        if isinstance(declared, _core.OptionalType):
            declared = declared.getElementType()
        return node("prim::ListConstruct", [value(y) for y in x], [declared]).output()

    def call(operation: Any, inputs: list[Any]) -> list[Any]:
        schema = _schema(operation)
        made = node(schema.name, inputs, schema.results)
        if made.schema() != schema.text:
            raise RuntimeError(f"{operation} would run as {made.schema()}")
        return list(made.outputs())

    for step in steps:
        declared = _schema(step.operation).arguments.items()
        results = call(step.operation, [value(step.arguments[k], kind) for k, kind in declared])
        for target, result in zip(step.copies, results, strict=False):
            if target is not None:
                call(torch.ops.aten.copy_.default, [value(target), result, value(False)])
    graph.registerOutput(graph.insertConstant(None))
    function = _core._create_function_from_graph("tape", graph)

    def run(inputs: Any) -> None:
        before = _core._get_graph_executor_optimize(False)  # for this thread
        try:
            with _core._InferenceMode(True):  # `torch.inference_mode` takes as long as two kernels
                function(inputs)
        finally:
            _core._set_graph_executor_optimize(before)

    # With too few tensors torch only prepares the graph, so that the first play is as quick as any.
    with suppress(RuntimeError):
        run(_core.ScriptList(tensors[1:]))
    return partial(run, _core.ScriptList(tensors))  # which is passed by reference
