"""Muon (Jordan et al. 2024): a hidden layer's weights step along their momentum, orthogonalised.

Adam scales each weight alone, so a few strong directions still fill a matrix's step. Here all
directions move about equally far, which takes fewer samples to learn the same.
"""

from collections.abc import Callable
from contextlib import ExitStack
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import hardshrink
from torch.nn.utils.rnn import pad_sequence

from mappo.models.replayable import replayable

STEP_SIZE = 0.5  # the root mean square of a step, as a share of the learning rate
NEGLIGIBLE = 1e-7  # of a matrix's norm; products of smaller entries become slow denormal numbers
MOST_PADDING = 64  # rows; more cost more than the calls that they save
# Each round maps every singular value s to a s + b s^3 + c s^5, which pulls it towards 1.
ROUNDS, (A, B, C) = 4, (3.4445, -4.7750, 2.0315)
LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention),
)


@replayable
def orthogonalized(matrices: Tensor) -> Tensor:
    """Matrices `[n, short, long]` with the same singular vectors, and singular values near 1."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = hardshrink(matrices / (norms + 1e-12), NEGLIGIBLE)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=B, alpha=C), x, beta=A)
    return x


@replayable
def write_directions(momenta: list[Tensor], changes: list[Tensor]) -> None:
    """Write each weight's step per unit of learning rate into its tensor of `changes`."""
    pairs = [(_wide(x), _wide(change)) for x, change in zip(momenta, changes, strict=True)]
    for kind in {_kind(x) for x, _ in pairs}:
        alike, (_, width) = [(x, change) for x, change in pairs if _kind(x) == kind], kind
        directions = orthogonalized(pad_sequence([x for x, _ in alike], batch_first=True))
        for direction, (_, change) in zip(directions, alike, strict=True):
            torch.mul(direction[: len(change)], STEP_SIZE * width**0.5, out=change)


def _kind(matrix: Tensor) -> tuple[int, int]:
    """Matrices of one kind go together. The rows of zeros that pad them change nothing."""
    rows, width = matrix.shape
    return ceil(rows / MOST_PADDING), width


def _wide(weight: Tensor) -> Tensor:
    """A view as a matrix whose rows are the short side, on which the Gram matrix is cheaper."""
    matrix = weight.view(len(weight), -1)
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


@replayable
def hidden_weights(model: nn.Module, run: Callable[[], Any]) -> set[Tensor]:
    """The weight matrices of those `LAYERS` that feed another one when `run` calls the model.

    That leaves heads, embeddings, biases and norms to Adam, whatever their sizes.
    """
    layers = [module for module in model.modules() if isinstance(module, LAYERS)]
    inputs: list[Any] = []
    with ExitStack() as undo, torch.enable_grad():
        for module in model.modules():  # so that this call draws no noise and moves no statistics
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(lambda _, x: inputs.extend(x)))
        run()
    waiting, upstream = [getattr(x, "grad_fn", None) for x in inputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in upstream:
            upstream.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    feeding = {node.variable for node in upstream if hasattr(node, "variable")}
    weights = (weight for layer in layers for weight in layer.parameters() if weight in feeding)
    return {weight for weight in weights if len(weight.squeeze().shape) > 1}
