"""Which readings of a feature are ordinary, and which are glitches or markers such as 9999.

All is told from a feature's *extremes*: the two highest and the two lowest distinct values so
far. A marker is one value however often it comes, so the second ones lie among the real readings.
A glitch is never common, so a rare reading counts only between values that have been, and makes a
marker of one of those only if that then lies `BEYOND_DOUBT`.

Extremes are `[2, 2, width]`: the first and then the second, each as the highest of `x` and of `-x`.
"""

from math import nan

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo.system.ranks import Ranks

NONE = -1e300  # in the place of an extreme that has not come yet
LARGEST = torch.finfo(torch.float32).max
FAR = 10.0  # in widths of the range between the second extremes
BEYOND_DOUBT = 50.0  # times as far, where a marker is told from rare readings alone
SAMPLE = 64  # readings of each feature, from which a batch's extremes are taken
TRIES = 16  # rows in which each of those is looked for
RARE = 12  # at each end of a sample, one reading in so many is passed over
JITTER = 1e-6  # values this close are one, as 0 and a float32's cos(pi / 2) are
_STRIDE = 1_000_003  # a prime, so its multiples fall on all steps, environments and agents alike


@replayable
def scattered(x: Tensor, mask: Tensor, rows: int) -> Tensor:
    """So many rows from all over `x [N, ...]`, with NaN for what is infinite or not in `mask`."""
    places = torch.arange(0, rows * _STRIDE, _STRIDE, device=x.device) % len(x)
    x, mask = x.index_select(0, places), mask.index_select(0, places)
    return x.where(mask.view(-1, *[1] * (x.ndim - 1)), nan).nan_to_num_(nan, nan, nan)


@replayable
def varied_sample(x: Tensor, mask: Tensor) -> Tensor:
    """Of `x [N, width]`: the median, and then readings that differ from it, or NaN for none.

    A plain sample of a sparse feature, or of one that is mostly a marker, would hold nothing else.
    """
    rows = scattered(x, mask, TRIES * SAMPLE)
    median = rows[:SAMPLE].nanmedian(0, keepdim=True).values
    others = rows.masked_fill_(rows == median, nan).view(TRIES, SAMPLE, -1)
    tries = torch.arange(TRIES, dtype=torch.uint8, device=x.device)[:, None, None]
    last_found = (~others.isnan() * tries).amax(0, keepdim=True)
    return torch.cat([median, others.gather(0, last_found.long())[0]])


@replayable
def widened(extremes: Tensor, sample: Tensor, ranks: Ranks) -> Tensor:
    """With the extremes of every rank's `sample [rows, width]`, which starts with a median."""
    samples = sample.new_zeros(ranks.size, *sample.shape, dtype=torch.float64)
    samples[ranks.rank] = sample
    samples = ranks.sum(samples)
    signed = torch.stack([samples, -samples]).where(samples.abs() < LARGEST, NONE)
    medians, others = signed[:, :, 0], signed[:, :, 1:].flatten(1, 2)

    rare = ((others > NONE).sum(1, keepdim=True) + RARE - 3) // RARE  # none of one or two readings
    common = others.topk(others.shape[1] // RARE + 2, 1).values.gather(1, rare)
    within = others.clamp(-common.flip(0), common).where(others > NONE, NONE)
    of_common = _including(extremes, torch.cat([within, medians], 1))
    with_rare = _including(of_common, others.clamp(max=of_common[0, :, None]))

    # A rare 0.99 says little against the 0 of a force that is clipped at 1, and much against 9999.
    before, after = _radii_out(of_common), _radii_out(with_rare)
    is_doubtful = (before <= 1) & (after > 1) & (after < BEYOND_DOUBT)
    return of_common.where(is_doubtful.any(0), with_rare)


@replayable
def _radii_out(extremes: Tensor) -> Tensor:
    """How far out the first extremes lie. Above 1, they are markers."""
    centre, radius = ordinary_range(extremes)
    return beyond(extremes[0], centre) / radius


@replayable
def _including(extremes: Tensor, values: Tensor) -> Tensor:
    """With these values, `[2, count, width]`, of `x` and of `-x`."""
    known = torch.cat([values, *extremes[:, :, None]], 1)
    first = known.amax(1)
    is_lower = known < (first - _jitter(first))[:, None]
    return torch.stack([first, known.where(is_lower, NONE).amax(1)])


@replayable
def ordinary_range(extremes: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of each feature's ordinary readings, and how far from it they may lie."""
    first = extremes[0]
    second = torch.maximum(extremes[1], -first.flip(0))  # a constant's is its first
    between = second.sum(0)
    # With under four values there is no range between them, and the smaller step stands in for it.
    width = between.where(between > _jitter(first), (first - second).amin(0))
    return (second[0] - second[1]) / 2, (FAR * width).clamp_(1 / LARGEST**0.9, LARGEST)


@replayable
def beyond(pair: Tensor, middle: Tensor) -> Tensor:
    """How far the first or the second extremes, `[2, width]`, lie above and below `middle`."""
    return pair - torch.stack([middle, -middle])


@replayable
def _jitter(first: Tensor) -> Tensor:
    """Less for a feature whose whole range is small."""
    return JITTER * first.sum(0).clamp_(0, 1)
