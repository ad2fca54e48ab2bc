"""Standardising observations by the running mean and variance of their ordinary readings."""

import torch
from torch import Tensor, nn

from mappo.models.extremes import FAR, NONE, beyond, ordinary_range, widened
from mappo.models.moments import kept_moments
from mappo.models.replayable import replayable
from mappo.system.devices import has_float64
from mappo.system.ranks import ALONE, Ranks

CLIP = 10.0  # of a standardised reading
REACH = 8.0  # within which the second extremes stay, so that the clip merges no common values
FORGETTING = 10  # times as fast as usual, which in a run's first updates is a fresh start
LEAST_SPREAD = 1e-14  # with less, a feature is taken for a constant
# As a share of the mean, about two steps of a reading's last digit. No scale is finer.
ROUNDING, PRECISE_ROUNDING = 2e-7, 1e-14


@replayable
class Normalizer(nn.Module):
    """Standardises the last axis. Far readings have no part in the statistics, and are clipped.

    A `precise` one is for readings with more digits than float32 has, such as timestamps. It takes
    most of their mean off as the `origin`, before they are rounded.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    extremes: Tensor
    origin: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, width: int, precise: bool = False) -> None:
        super().__init__()
        self.precise = precise
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("extremes", torch.full((2, 2, width), NONE, dtype=torch.float64))
        self.register_buffer("origin", torch.zeros(width))
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    @property
    def dtype(self) -> torch.dtype:
        """In which it takes its readings."""
        return torch.float64 if self.precise and has_float64(self.shift.device) else torch.float32

    def forward(self, x: Tensor, repeats: int = 1) -> Tensor:
        """In float32, of `x [..., repeats * width]`."""

        def repeated(y: Tensor) -> Tensor:
            return y if repeats == 1 else y.repeat(repeats)

        if self.precise:
            x = (x - repeated(self.origin)).float()
        return (x - repeated(self.shift)).div_(repeated(self.scale)).clamp_(-CLIP, CLIP)

    @torch.no_grad()
    def survey(self, sample: Tensor, ranks: Ranks = ALONE) -> None:
        """Learn from a `varied_sample` which readings are ordinary. Call it before `update`."""
        self.extremes.copy_(widened(self.extremes, sample, ranks))

    @torch.no_grad()
    def update(self, x: Tensor, mask: Tensor, ranks: Ranks = ALONE) -> None:
        """Take in the ordinary readings of the rows of `x [N, width]` that `mask [N]` keeps."""
        centre, radius = (y.to(x.dtype) for y in ordinary_range(self.extremes))
        # In these units, sums keep their precision in float32 and squares stay within its range.
        deviation = (x - centre).div_(radius)
        kept = deviation.abs().lt_(mask[:, None])  # 0 or 1, which is quicker than a boolean
        deviation.nan_to_num_(0, 0, 0).mul_(kept)
        count, mean, variance = kept_moments(deviation, kept, radius.double(), ranks)

        rows = ranks.sum(mask.sum())
        self.count += rows
        usual = rows / self.count.clamp(min=1)
        share = (count > 0) * self._share_of_batch(usual, centre, radius, mean**2 + variance)
        step = mean + centre - self.mean
        self.mean.lerp_(mean + centre, share)
        self.variance.copy_((1 - share) * (self.variance + share * step**2) + share * variance)
        self._derive_shift_and_scale()

    def fit_origin(self) -> None:
        """After taking the tensors of one that was `precise`, which this one may not be."""
        if not self.precise:
            self.shift += self.origin
            self.origin.zero_()

    def _share_of_batch(
        self, usual: Tensor, centre: Tensor, radius: Tensor, square: Tensor
    ) -> Tensor:
        """Larger if the statistics lie much wider around `centre` than the batch's mean `square`.

        Then a marker has passed for a reading. To forget it at once would make its input jump, and
        undo a trained policy. So it drifts out to the clip, where a fresh start cannot move it.
        """
        offset, first = (self.mean - centre) ** 2, self.extremes[0]
        spoilt = offset + self.variance > 2 * (square + (radius.double() / FAR) ** 2)
        out = beyond(first, centre)
        drifts = (out > radius) & (beyond(first, self.mean) < CLIP * self.scale)
        furthest = (out * drifts).amax(0) / self.scale
        pace = (FORGETTING * usual).clamp(max=1)
        # Where the marker's input is still small, the scale can shrink by far more in one step.
        kept = (1 - pace) * (furthest / (furthest + pace)) ** 2
        return (1 - kept).where(spoilt, usual)

    def _derive_shift_and_scale(self) -> None:
        if self.precise:
            self.origin.copy_(self.mean)
        self.shift.copy_(self.mean - self.origin)
        std = self.variance.sqrt()
        finest = self.mean.abs() * (PRECISE_ROUNDING if self.precise else ROUNDING)
        spread = std.clamp(min=beyond(self.extremes[1], self.mean).amax(0) / REACH)
        self.scale.copy_(spread.clamp(min=finest).where(spread > LEAST_SPREAD, 1))
