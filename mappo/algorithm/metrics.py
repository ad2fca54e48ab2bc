"""Metrics as sums and counts, which add up over blocks, minibatches and ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from mappo.system.ranks import Ranks

Sums = dict[tuple[str, ...], Tensor]
"""For each set of metrics that cover the same rows: their sums, and then the number of rows."""


def masked_sums(metrics: dict[str, Tensor], weight: Tensor) -> Sums:
    """`weight [rows]` is 1 for a row that counts, and 0 for the others."""
    columns = [x.detach().flatten().float() for x in metrics.values()]
    return {tuple(metrics): torch.stack([*columns, torch.ones_like(weight)]) @ weight}


def plain_sums(name: str, values: list[Tensor]) -> Sums:
    """Each of the `values` is one number, and counts as a row."""
    return {(name,): pad(torch.stack(values)[:, None], (0, 1), value=1).sum(0)}


def reported_sums(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """A `[sum, count]` of each of the environment's metrics, which are `[T, B]`, or NaN."""
    return {
        f"info/{name}": torch.stack([x.double().nansum(), (~x.isnan()).sum()])
        for name, x in metrics.items()
    }


def means(all_sums: Iterable[Sums], ranks: Ranks) -> dict[str, Tensor]:
    """Each metric's mean over all ranks, or 0 if it had no rows."""
    parts: dict[tuple[str, ...], list[Tensor]] = {}
    for sums in all_sums:
        for names, x in sums.items():
            parts.setdefault(names, []).append(x)
    totals = ranks.sum(torch.cat([torch.stack(xs).sum(0) for xs in parts.values()]))
    found: dict[str, Tensor] = {}
    for names, total in zip(parts, totals.split([len(x) + 1 for x in parts]), strict=True):
        found.update(zip(names, total[:-1] / total[-1].clamp(min=1), strict=True))
    return found
