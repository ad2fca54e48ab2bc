"""Between the units that a policy acts in and the values of one `Box`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from mappo.errors import UsageError
from mappo.models.replayable import replayable
from mappo.spaces import Leaf

ActionRange = Sequence[float] | Literal["auto"] | None  # as `model.action_range`
SHARPNESS = 2.0  # of a Simplex's softmax; a new policy's shares are then spread about evenly
WIDE = 100  # bounds that are further apart may say little about the size of a good action


@replayable
class Bounds(nn.Module):
    """Maps -1 and 1 to `centre - radius` and `centre + radius`, and clips to `low` and `high`.

    The two pairs are the same, unless an entry lacks a bound or `rescale` has narrowed it.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    bounded: Tensor  # on both sides

    def __init__(self, leaf: Leaf, action_range: ActionRange = None) -> None:
        super().__init__()
        self.whole = not leaf.dtype.is_floating_point
        low, high = (np.asarray(bound, np.float64) for bound in (leaf.space.low, leaf.space.high))
        below, above = leaf.space.bounded_below, leaf.space.bounded_above
        if action_range is not None and action_range != "auto":
            low, high = _within(leaf, low, high, action_range)
            below = above = True
        # Gymnasium also writes "no bound" as the largest number of the dtype.
        huge = 2.0**31 - 1 if self.whole else 1e30
        below, above = below & (low > -huge), above & (high < huge)
        a, b = np.where(below, low, 0), np.where(above, high, 0)
        centre = np.select([below & above, below, above], [(a + b) / 2, a + 1, b - 1], 0)
        # Half a step more on each side gives the end values of an integer Box their fair share.
        radius = np.where(below & above & (b > a), (b - a) / 2 + 0.5 * self.whole, 1)
        if self.whole:
            low, high = low.clip(-(2**53), 2**53), high.clip(-(2**53), 2**53)
        dtype = torch.float32 if leaf.dtype in (torch.float16, torch.float32) else torch.float64
        self.register_buffer("bounded", torch.tensor(below & above), persistent=False)
        # A range that is measured is stored with the weights.
        self.measured = action_range == "auto" and not np.all(below & above & (b - a <= WIDE))
        for name, value in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            stored = self.measured and name in ("centre", "radius")
            self.register_buffer(name, torch.tensor(value, dtype=dtype), persistent=stored)

    def forward(self, units: Tensor) -> Tensor:
        units = units.to(self.radius.device)  # the CPU, if the policy's device has no float64
        value = self.centre + self.radius * units.to(self.radius.dtype)
        return (value.round() if self.whole else value).clamp(self.low, self.high)

    def to_units(self, value: Tensor) -> Tensor:
        return ((value.to(self.centre.dtype) - self.centre) / self.radius).float()

    def limits(self) -> Tensor:
        """`[2, ...]`: the lowest and the highest units that are not clipped."""
        ends = [self.low - 0.5, self.high + 0.5] if self.whole else [self.low, self.high]
        return self.to_units(torch.stack(ends))

    @property
    def widest(self) -> Tensor:
        """The radius that reaches from bound to bound."""
        return self.high / 2 - self.low / 2

    def rescale(self, entries: Tensor, radius: float) -> None:
        """Give these entries that radius, as near to 0 as their bounds allow."""
        new = self.widest.clamp(max=radius)
        centre = torch.zeros_like(new).clamp(self.low + new, self.high - new)
        self.centre.copy_(centre.where(entries, self.centre))
        self.radius.copy_(new.where(entries, self.radius))


@replayable
class Shares(nn.Module):
    """Maps any numbers to those of a Simplex, by a softmax over the last axis."""

    def forward(self, units: Tensor) -> Tensor:
        return (SHARPNESS * units).softmax(-1)

    def to_units(self, value: Tensor) -> Tensor:
        logarithms = value.float().clamp(min=1e-4).log()
        return (logarithms - logarithms.mean(-1, keepdim=True)) / SHARPNESS


def _within(
    leaf: Leaf, low: np.ndarray, high: np.ndarray, action_range: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    least, most = action_range
    if not leaf.dtype.is_floating_point:
        least, most = np.ceil(least), np.floor(most)
    low, high = np.maximum(low, least), np.minimum(high, most)
    if np.any(low > high):
        raise UsageError(
            f"model.action_range=[{action_range[0]:g},{action_range[1]:g}] leaves no value for an "
            f"entry of {leaf.name}, which is {leaf.space}. Give a range that overlaps every Box. "
            "per_group.GROUP.model.action_range sets it for one group."
        )
    return low, high
