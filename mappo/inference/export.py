"""Each group's actor as an ONNX file, with a JSON file that describes its inputs and outputs."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mappo.errors import UsageError
from mappo.inference.onnx_model import GreedyActor, Port
from mappo.policy import Policy
from mappo.run.atomic import write_atomically
from mappo.run.description import group_to_json

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
OPSET = 18
TRACED_BATCH = 5
CHECKED_BATCHES = (1, 3)
LARGEST_BATCH = 2**31 - 1  # with no bound, torch 2.6 cannot trace a slice and freezes the batch


def export_onnx(
    policy: Policy | str | os.PathLike[str], folder: str | os.PathLike[str], *, trust: bool = False
) -> dict[str, Path]:
    """Write `GROUP.onnx` and `GROUP.json` for each group, and return the ONNX files by group.

    `policy` may be what `Policy.load` takes. Nothing is written unless onnxruntime has run every
    graph and agreed with torch.
    """
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise UsageError(f"Export needs more packages. Run: pip install {' '.join(missing)}")
    if not isinstance(policy, Policy):
        policy = Policy.load(policy, trust=trust)
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create the folder {folder}: {error.strerror}.") from None

    actors = {name: GreedyActor(module) for name, module in policy.modules.items()}
    graphs = {name: _checked_graph(name, actor) for name, actor in actors.items()}
    for name, actor in actors.items():
        write_atomically(folder / f"{name}.onnx", graphs[name])
        text = json.dumps(_description(name, actor), indent=2, default=str)
        write_atomically(folder / f"{name}.json", text.encode() + b"\n")
    return {name: folder / f"{name}.onnx" for name in actors}


def _checked_graph(name: str, actor: GreedyActor) -> bytes:
    try:
        graph = _graph(actor)
        _compare(graph, actor)
    except Exception as error:  # torch, onnxscript and onnxruntime each have types of their own
        cause = error.__cause__ or error
        raise UsageError(
            f"The actor of group {name!r} cannot be exported. {type(cause).__name__}: "
            f"{str(cause).strip().splitlines()[0][:300]}\nA model of your own must use tensor "
            "operations only: no branch on a value, no noise, and x.shape[i] in place of len(x)."
        ) from error
    return graph


def _graph(actor: GreedyActor) -> bytes:
    example, batch = actor.example(TRACED_BATCH), torch.export.Dim("batch", max=LARGEST_BATCH)
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            actor,
            (example,),
            input_names=[port.name for port in actor.inputs],
            output_names=[port.name for port in actor.outputs],
            dynamic_shapes=([{0: batch}] * len(example),),
            opset_version=OPSET,
            dynamo=True,
            optimize=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _name_batch_axis(model.graph)
    for node in model.graph.node:  # they hold stack traces, with the author's folders in them
        del node.metadata_props[:]
    return model.SerializeToString()


def _name_batch_axis(graph: Any) -> None:
    """Older versions of torch call it `s0`, whatever name they are given."""
    given = {value.type.tensor_type.shape.dim[0].dim_param for value in graph.input} - {""}
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in given:
                axis.dim_param = "batch"


def _compare(graph: bytes, actor: GreedyActor) -> None:
    """Tracing can freeze a size or a branch without a word, so try other inputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    for batch in CHECKED_BATCHES:
        example = actor.example(batch)
        feed = {port.name: x.numpy() for port, x in zip(actor.inputs, example, strict=True)}
        with torch.no_grad():
            wanted: list[Tensor] = actor(example)
        for port, x, got in zip(actor.outputs, wanted, session.run(None, feed), strict=True):
            slack = 1e-3 * float(x.abs().max()) + 1e-5 if x.is_floating_point() and x.numel() else 0
            if got.shape != x.shape or not np.allclose(got, x.numpy(), rtol=0, atol=slack):
                raise ValueError(f"onnxruntime and torch differ in {port.name} at batch {batch}.")


def _description(name: str, actor: GreedyActor) -> dict[str, Any]:
    def entry(port: Port) -> dict[str, Any]:
        return {
            "name": port.name,
            "shape": ["batch", *port.shape],
            "dtype": str(port.dtype).removeprefix("torch."),
            "path": list(port.path),
            "about": port.about,
        }

    return {
        "format": 1,
        "group": name,
        "row": "agent" if actor.single_agents else "group",
        "inputs": [entry(port) for port in actor.inputs],
        "outputs": [entry(port) for port in actor.outputs],
        "feedback": actor.feedback,
        **group_to_json(actor.group),
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and on packages that nothing here uses."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
