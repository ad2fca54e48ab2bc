"""Metrics as sums and counts, which add up over blocks, minibatches and ranks."""

import torch
from torch import Tensor

from mappo.system.ranks import Ranks

Tally = dict[tuple[str, ...], Tensor]
"""For each set of metrics that cover the same rows: their sums, and then the count."""


def weighted(rows: dict[str, Tensor], weight: Tensor) -> Tally:
    columns = [x.flatten().float() for x in rows.values()]
    return {tuple(rows): torch.stack([*columns, torch.ones_like(weight)]) @ weight}


def add(tally: Tally, more: Tally) -> None:
    for names, sums in more.items():
        tally[names] = tally[names] + sums if names in tally else sums.clone()


def means(tally: Tally, ranks: Ranks) -> dict[str, Tensor]:
    totals = ranks.sum(torch.cat([*tally.values()])).split([len(x) for x in tally.values()])
    return {
        name: mean
        for names, sums in zip(tally, totals, strict=True)
        for name, mean in zip(names, sums[:-1] / sums[-1].clamp(min=1), strict=True)
    }
