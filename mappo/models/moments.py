"""Running mean and variance, for observations and for value targets."""

import torch
from torch import Tensor, nn

from mappo.system.ranks import ALONE, Ranks


def masked_moments(x: Tensor, mask: Tensor, ranks: Ranks = ALONE) -> tuple[Tensor, Tensor, Tensor]:
    """Count, mean and variance over all ranks of the rows of `x [N, width]` that `mask` keeps."""
    weight = mask.to(x.dtype)
    x = torch.where(mask[:, None], x, 0)
    # Not `weight @ x`: over many rows its rounding error would pass for the spread of a constant.
    sums = ranks.sum(torch.cat([x.sum(0), weight.sum()[None]]))
    count = sums[-1]
    mean = sums[:-1] / count.clamp(min=1)
    variance = ranks.sum(weight @ x.sub_(mean).square_()) / count.clamp(min=1)
    return count, mean, variance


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
        # Sums of deviations keep their precision in float32 where sums of values would not.
        deviation = (x - self.shift).reshape(-1, len(self.shift))
        count, mean, variance = masked_moments(deviation, mask.flatten(), ranks)
        self.count += count
        share = count / self.count.clamp(min=1)
        step = mean.double() + self.shift - self.mean
        self.mean += share * step
        self.variance.copy_((1 - share) * (self.variance + share * step**2) + share * variance)
        std = self.variance.sqrt()
        self.shift.copy_(self.mean)
        # The spread of a constant is rounding error, which must not be blown up.
        self.scale.copy_(torch.where(std > 1e-6 * self.mean.abs() + 1e-8, std, 1))
