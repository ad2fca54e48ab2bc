"""Running mean and variance, for observations and for value targets."""

import torch
from torch import Tensor, nn

from mappo.models.replayable import replayable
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


@replayable
class RunningMoments(nn.Module):
    """Standardises the last axis by all the rows that `update` has been shown."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift).div_(self.scale)

    def restore(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)

    @torch.no_grad()
    def update(self, x: Tensor, mask: Tensor, ranks: Ranks = ALONE) -> None:
        x, mask = x.reshape(-1, len(self.shift)), mask.flatten()
        count, mean, variance = masked_moments(x, mask, ranks)
        rows = count[0]
        self.count += rows
        share = (count > 0) * (rows / self.count.clamp(min=1))
        step = mean - self.mean
        self.mean += share * step
        self.variance.copy_((1 - share) * (self.variance + share * step**2) + share * variance)
        self.shift.copy_(self.mean)
        self.scale.copy_(spread(self.mean, self.variance, otherwise=1))


def kept_moments(x: Tensor, kept: Tensor, unit: Tensor | float, ranks: Ranks) -> Moments:
    """Of `x * unit`. `x [N, width]` is 0 wherever `kept [N, width]` is, and is overwritten."""
    count, total = ranks.sum(torch.stack([kept.sum(0).double(), x.sum(0) * unit]))
    mean = total / count.clamp(min=1)
    squares = x.addcmul_(kept, (mean / unit).to(x.dtype), value=-1).square_().sum(0)
    return count, mean, ranks.sum(squares * unit**2) / count.clamp(min=1)
