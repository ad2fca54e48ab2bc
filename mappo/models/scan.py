"""A recurrent cell's plain loop over time. `fused/` has faster ones that give the same."""

import torch
from torch import Tensor, nn

from mappo.models.replayable import replayable


@replayable
def scan(
    cell: nn.Module, x: Tensor, memory: Tensor, first: Tensor, active: Tensor
) -> tuple[Tensor, Tensor]:
    """The plain loop over `x [T, N, inputs]`: the outputs, and the memory `[N, width]` after it."""
    outputs = []
    for x_t, first_t, active_t in zip(x, first, active, strict=True):
        memory = torch.where(first_t, 0.0, memory)
        if isinstance(cell, nn.LSTMCell):
            moved = torch.cat(cell(x_t, memory.chunk(2, -1)), -1)
        else:
            moved = cell(x_t, memory)
        memory = torch.where(active_t, moved, memory)
        outputs.append(memory.chunk(2, -1)[0] if isinstance(cell, nn.LSTMCell) else memory)
    return torch.stack(outputs), memory
