"""What the GRU's and the LSTM's fast paths share."""

import torch
from torch import Tensor

from mappo.errors import UsageError
from mappo.models.replayable import replayable

SHUT = 1e9  # added to the sum inside a gate, it makes the gate exactly 1, and its slope 0
sigmoid_slope = torch.ops.aten.sigmoid_backward.grad_input  # (g, s) -> g s (1 - s)
tanh_slope = torch.ops.aten.tanh_backward.grad_input  # (g, n) -> g (1 - n n)


@replayable
def to_tanh(sigmoid: Tensor, minus_one: Tensor) -> Tensor:
    """From sigmoid(2a) to tanh(a), in place. Torch's own tanh can take three times as long."""
    return torch.add(minus_one, sigmoid, alpha=2, out=sigmoid)


@replayable
def first_order_only() -> None:
    if torch.is_grad_enabled():
        raise UsageError("The fused memory has no second derivative. Set replay=off to get one.")
