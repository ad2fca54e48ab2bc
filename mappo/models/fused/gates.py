"""What the GRU's and the LSTM's fast paths share."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo.models.scan import scan

SHUT = 1e9  # added to the sum inside a gate, it makes the gate exactly 1, and its slope 0
sigmoid_slope = torch.ops.aten.sigmoid_backward.grad_input  # (g, s) -> g s (1 - s)
tanh_slope = torch.ops.aten.tanh_backward.grad_input  # (g, n) -> g (1 - n n)


@replayable
def to_tanh(sigmoid: Tensor, minus_one: Tensor) -> Tensor:
    """From sigmoid(2a) to tanh(a), in place. Torch's own tanh can take three times as long."""
    return torch.add(minus_one, sigmoid, alpha=2, out=sigmoid)


@replayable
def plain_gradients(ctx: Any, inputs: Sequence[Tensor], *gradients: Tensor) -> tuple[Any, ...]:
    """A fused scan's backward pass by way of the plain loop, for a second derivative.

    `inputs` are the scan's tensors: x, the memory, `first`, `active` and the cell's parameters.
    """
    inputs = [x.view_as(x) for x in inputs]  # so that no gradient goes on through their history
    cell = copy(ctx.cell)
    cell._parameters = dict(zip(cell._parameters, inputs[4:], strict=True))
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(scan(cell, *inputs[:4]), wanted, gradients, create_graph=True))
    return None, *(next(found) if x.requires_grad else None for x in inputs)
