"""The running mean and deviation of value targets, which are the critic's units."""

import torch
from torch import Tensor, nn

from mappo.models.moments import masked_moments, spread
from mappo.models.replayable import replayable
from mappo.system.ranks import ALONE, Ranks


@replayable
class ValueNormalizer(nn.Module):
    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(1))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift).div_(self.scale)

    def restore(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)

    def forget(self, wanted: Tensor) -> None:
        """If that is true, the next update replaces the statistics."""
        self.count.masked_fill_(wanted, 0)
        self.mean.masked_fill_(wanted, 0)

    @torch.no_grad()
    def update(self, targets: Tensor, mask: Tensor, ranks: Ranks = ALONE) -> None:
        count, mean, variance = masked_moments(targets.reshape(-1, 1), mask.flatten(), ranks)
        self.count += count[0]
        share = count / self.count.clamp(min=1)
        step = mean - self.mean
        self.mean += share * step
        self.variance.copy_((1 - share) * (self.variance + share * step**2) + share * variance)
        self.shift.copy_(self.mean)
        self.scale.copy_(spread(self.mean, self.variance, otherwise=1))
