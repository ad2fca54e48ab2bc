"""What the ranks of a distributed run settle between a rollout and its update."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from mappo.errors import UsageError
from mappo.system.ranks import Ranks


def sum_over_ranks(sums: dict[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Each is a `[sum, count]`. Environments may report different metrics on different ranks."""
    if ranks.size == 1:
        return sums
    names = list(dict.fromkeys(name for each in ranks.gather([*sums]) for name in each))
    nothing = torch.zeros_like(next(iter(sums.values()))).double()
    pairs = torch.stack([sums.get(name, nothing).double() for name in names])
    return dict(zip(names, ranks.sum(pairs), strict=True))


class ModelAgreement:
    def __init__(self, ranks: Ranks, agreed: Iterable[Tensor] = ()) -> None:
        self._ranks, self._agreed = ranks, set(agreed)  # those that are equal on all ranks

    def settle(self, named_tensors: Callable[[], Mapping[str, Tensor]]) -> None:
        """A layer that was added on every rank gets the first weights of rank 0."""
        if self._ranks.size == 1:
            return
        tensors = named_tensors()
        mine = {(k, x.shape, x.requires_grad, x in self._agreed) for k, x in tensors.items()}
        if different := {x[0] for theirs in self._ranks.gather(mine) for x in mine ^ theirs}:
            raise UsageError(
                f"{min(different)} was replaced, added or frozen on some ranks only. Change the "
                "models in the same way, and at the same update, on every rank."
            )
        for x in tensors.values():
            if x not in self._agreed:
                self._ranks.copy_first(x.detach())
        self._agreed = set(tensors.values())
