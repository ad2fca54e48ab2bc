"""The vectors by which an actor tells the agents of its group apart."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import one_hot

BASE = 16


def id_table(slots: int, kind: bool | Literal["auto", "digits"]) -> Tensor:
    """`[slots, width]`: a row for each slot, given `model.agent_id`. With no ids, the width is 0.

    `digits` has a one-hot for each digit of the slot's number, so 1,000 agents take a width of 36.
    """
    if slots == 1 or kind not in (True, "digits"):
        return torch.zeros(slots, 0)
    if kind is True:
        return torch.eye(slots)
    digits, rest = [], torch.arange(slots)
    while rest.any():
        digits.append(one_hot(rest % BASE))
        rest = rest // BASE
    return torch.cat(digits, 1).float()
