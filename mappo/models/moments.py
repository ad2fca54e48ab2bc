"""Running mean and variance, for observations and for value targets."""

import torch
from torch import Tensor, nn

from mappo.models.replayable import replayable
from mappo.system.ranks import ALONE, Ranks

FAR = 1e12  # a reading this far from the mean is taken for a marker, such as "nothing in range"
SAMPLE = 64  # rows from which a feature's order of magnitude is judged

Moments = tuple[Tensor, Tensor, Tensor]  # count, mean and variance, each [width] in float64


def masked_moments(x: Tensor, mask: Tensor, ranks: Ranks = ALONE) -> Moments:
    """The moments over all ranks of the rows of `x [N, width]` that `mask [N]` keeps."""
    x = torch.where(mask[:, None], x, 0).double()  # a square may be out of float32's range
    return _moments(x, mask.double()[:, None].expand_as(x), 1.0, ranks)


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
    def update(self, x: Tensor, mask: Tensor, ranks: Ranks = ALONE, markers: bool = False) -> None:
        """With `markers`, infinite and far readings are left out, as they would drown the rest."""
        x, mask = x.reshape(-1, len(self.shift)), mask.flatten()
        if markers:
            rows = ranks.sum(mask.sum())
            count, mean, variance = _moments_without_markers(x, mask, self.shift, ranks)
        else:
            count, mean, variance = masked_moments(x, mask, ranks)
            rows = count[0]
        self.count += rows
        share = (count > 0) * (rows / self.count.clamp(min=1))
        step = mean - self.mean
        self.mean += share * step
        self.variance.copy_((1 - share) * (self.variance + share * step**2) + share * variance)
        self.shift.copy_(self.mean)
        self.scale.copy_(spread(self.mean, self.variance, otherwise=1))


def _moments_without_markers(x: Tensor, mask: Tensor, shift: Tensor, ranks: Ranks) -> Moments:
    # A feature whose readings are all huge is measured in a larger unit, so they are not far. Its
    # largest reading has no say in that unit, as a marker may be what it reads most of the time.
    rows = slice(None, None, len(x) // SAMPLE | 1)
    size = x[rows].abs().nan_to_num(0, 0, 0) * mask[rows, None]
    votes = (size > 0) & (size < size.amax(0))
    typical = (size.where(votes, 1).log().sum(0) / votes.sum(0).clamp(min=1)).exp()
    unit = (typical * (1e6 / FAR)).clamp(min=1)  # so far is a million times the typical size
    # Sums of deviations keep their precision in float32 where sums of values would not.
    deviation = torch.addcdiv(-shift / unit, x, unit)
    kept = deviation.abs().lt_(FAR * mask[:, None])  # 0 or 1, which is quicker than a boolean
    deviation.nan_to_num_(0, 0, 0).mul_(kept)
    count, mean, variance = _moments(deviation, kept, unit.double(), ranks)
    return count, mean + shift, variance


def _moments(x: Tensor, kept: Tensor, unit: Tensor | float, ranks: Ranks) -> Moments:
    """Of `x * unit`. `x [N, width]` is 0 wherever `kept [N, width]` is, and is overwritten."""
    count, total = ranks.sum(torch.stack([kept.sum(0).double(), x.sum(0) * unit]))
    mean = total / count.clamp(min=1)
    squares = x.addcmul_(kept, (mean / unit).to(x.dtype), value=-1).square_().sum(0)
    return count, mean, ranks.sum(squares * unit**2) / count.clamp(min=1)
