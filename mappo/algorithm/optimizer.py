"""Torch's fused Adam on one flat gradient, or Muon for its matrices, decided on the device.

A step must be skipped without asking the host: when a group has no rows in a minibatch, or when a
gradient is not finite. The flat buffer is also the one message that ranks exchange per step.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from mappo.algorithm import muon
from mappo.system.ranks import ALONE, Ranks

# The kernel behind torch.optim.Adam(fused=True).
_fused_adam: Callable[..., None] = partial(
    torch._fused_adam_, beta1=0.9, beta2=0.999, weight_decay=0.0, amsgrad=False, maximize=False
)


class Optimizer:
    def __init__(
        self,
        parameters: Iterable[Tensor],
        eps: float,
        max_norm: float | None,
        ranks: Ranks = ALONE,
        with_muon: bool = False,
        shares: int = 1,  # how many threads may accumulate at once, each into a sum of its own
    ) -> None:
        parameters = list(parameters)
        self.parameters = [p for p in parameters if p.requires_grad]
        self.eps, self.max_norm, self.ranks = eps, max_norm, ranks
        sizes = [p.numel() for p in self.parameters]
        size, device = sum(sizes), parameters[0].device if parameters else None
        self._shares = [torch.zeros(size + 2, device=device) for _ in range(shares)]
        self._sums = self._shares[0]
        self._gradient, self._loss, self._count = self._sums[:size], *self._sums[size:]
        self._change, self.mean, self.square = (torch.zeros(size, device=device) for _ in range(3))
        self._changes = [
            part.view(p.shape)
            for part, p in zip(self._change.split(sizes), self.parameters, strict=True)
        ]
        self._stacks = muon.stacks(self.mean.split(sizes), self._changes) if with_muon else []
        self.steps = torch.zeros((), dtype=torch.long, device=device)
        self._poison = torch.zeros((), device=device)  # NaN once anything was not finite

    @property
    def diverged(self) -> Tensor:
        return self._poison.isnan()

    def gradient(self, loss_sum: Tensor, count: Tensor) -> Tensor:
        """The flat gradient of a loss summed over `count` rows, and then that loss and count."""
        if not loss_sum.requires_grad:  # a model whose weights are all frozen
            return torch.zeros_like(self._sums)
        gradients = torch.autograd.grad(loss_sum, self.parameters, materialize_grads=True)
        return torch.cat([x.reshape(-1) for x in (*gradients, loss_sum.detach(), count)])

    def accumulate(self, gradient: Tensor, share: int = 0) -> None:
        self._shares[share].add_(gradient)

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> Tensor:
        """Step along the mean of what was accumulated on all ranks. Returns the gradient's norm."""
        for share in self._shares[1:]:
            self._sums += share
            share.zero_()
        self.ranks.sum(self._sums)
        scale = self._count.clamp(min=1)
        norm = torch.linalg.vector_norm(self._gradient).div_(scale)
        poison = (norm + self._loss).mul_(0)
        self._poison += poison
        go = self._count.gt(poison)  # false with no rows, and false against NaN
        if self.max_norm is not None:
            scale *= (norm / self.max_norm).clamp_(min=1)
        self.steps += go
        _fused_adam(
            [self._change.zero_()],  # it moves zeros, which gives the change
            [self._gradient],
            [self.mean],
            [self.square],
            [],
            [self.steps.float()],
            lr=lr,
            eps=self.eps,
            grad_scale=scale,
            found_inf=(~go).float(),
        )
        for stack in self._stacks:
            stack.write_changes(go * lr)
        if self.parameters:
            torch._foreach_add_(self.parameters, self._changes)
        self._sums.zero_()
        return norm

    def state(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "square": self.square, "steps": self.steps}
