"""A GRU or LSTM that runs over time and can start afresh inside a sequence."""

from math import log
from typing import Any

import torch
from torch import Tensor, nn

from mappo.models.changes import is_built_in
from mappo.models.fused.gru_scan import gru_scan
from mappo.models.fused.lstm_scan import lstm_scan
from mappo.models.replayable import replayable
from mappo.models.scan import scan
from mappo.system.torch_state import inside_func_transform

FUSED = {nn.GRUCell: gru_scan, nn.LSTMCell: lstm_scan}


@replayable
class Memory(nn.Module):
    """A GRU or an LSTM that can start afresh inside a sequence, for a model of your own.

    `kind` is `"gru"` or `"lstm"`. `inputs` and `size` are the widths of its input and its output.
    An LSTM's memory is its hidden and its cell state end to end, so it is twice as wide.
    At first its units forget at many rates, the slowest in about `span` steps. Without
    `orthogonal`, it has torch's own first weights and biases.
    """

    def __init__(
        self, inputs: int, size: int, kind: str = "gru", orthogonal: bool = True, span: int = 100
    ) -> None:
        super().__init__()
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](inputs, size)
        self.size = size
        self.fused = False  # a trainer sets it, unless replay=off
        self.width = size if kind == "gru" else 2 * size
        if orthogonal:
            for name, parameter in self.cell.named_parameters():
                (nn.init.orthogonal_ if "weight" in name else nn.init.zeros_)(parameter)
            # A unit whose gate has the bias log(n) keeps n / (n + 1) of its state at each step.
            gates = self.cell.bias_hh.data.view(-1, size)
            gates[1] = torch.linspace(0, log(span), size)
            if kind == "lstm":  # as in a GRU, it takes in as much as it forgets
                gates[0] -= gates[1]

    def initial(self, *axes: int) -> Tensor:
        """An empty memory with these leading axes, such as `B, A` for an actor."""
        return self.cell.weight_hh.new_zeros(*axes, self.width)

    def forward(
        self, x: Tensor, memory: Tensor, first: Tensor, active: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """From `x [T, ..., inputs]`, the outputs `[T, ..., size]` and the memory after them.

        The memory is cleared before each step at which `first [T, ...]` is true, and changes only
        where `active [T, ...]` is true.
        """
        if torch.is_autocast_enabled(x.device.type):  # rounding would add up over time
            with torch.autocast(x.device.type, enabled=False):
                return self.forward(x.float(), memory, first, active)
        active = torch.ones_like(first) if active is None else active
        fast = self.fused and _is_stock(self.cell) and not inside_func_transform()
        outputs, memory = (FUSED[type(self.cell)] if fast else scan)(
            self.cell,
            x.flatten(1, -2),
            memory.flatten(0, -2),
            first.flatten(1)[..., None],
            active.flatten(1)[..., None],
        )
        return outputs.unflatten(1, first.shape[1:]), memory.unflatten(0, first.shape[1:])


def _is_stock(cell: Any) -> bool:
    """A fused scan never calls the cell, so it would miss a hook or another `forward`."""
    if type(cell) not in FUSED or not cell.bias or not is_built_in(cell):
        return False
    return str(type(cell).forward.__globals__["__name__"]).startswith("torch.")
