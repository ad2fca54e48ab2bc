"""The mean and variance of a batch, over all ranks."""

import torch
from torch import Tensor

from mappo.system.ranks import ALONE, Ranks

Moments = tuple[Tensor, Tensor, Tensor]  # count, mean and variance, each [width] in float64


def masked_moments(x: Tensor, mask: Tensor, ranks: Ranks = ALONE) -> Moments:
    """The moments over all ranks of the rows of `x [N, width]` that `mask [N]` keeps."""
    x = torch.where(mask[:, None], x, 0).double()  # a square may be out of float32's range
    return kept_moments(x, mask.double()[:, None].expand_as(x), 1.0, ranks)


def spread(mean: Tensor, variance: Tensor, otherwise: float) -> Tensor:
    """The standard deviation, or `otherwise` where that is only the rounding of a constant."""
    std = variance.sqrt()
    return torch.where(std > 1e-6 * mean.abs() + 1e-14, std, otherwise).float()


def kept_moments(x: Tensor, kept: Tensor, unit: Tensor | float, ranks: Ranks) -> Moments:
    """Of `x * unit`. `x [N, width]` is 0 wherever `kept [N, width]` is, and is overwritten."""
    count, total = ranks.sum(torch.stack([kept.sum(0).double(), x.sum(0) * unit]))
    mean = total / count.clamp(min=1)
    squares = x.addcmul_(kept, (mean / unit).to(x.dtype), value=-1).square_().sum(0)
    return count, mean, ranks.sum(squares * unit**2) / count.clamp(min=1)
