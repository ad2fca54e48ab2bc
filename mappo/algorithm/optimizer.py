"""Adam on one flat gradient, with every decision made on the device.

`torch.optim.Adam` cannot skip a step without asking the host, and this one must: when a group has
no rows in a minibatch, or when a gradient is not finite. The flat buffer is also the one message
that ranks exchange per step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from mappo.ranks import ALONE, Ranks

BETAS = (0.9, 0.999)


class Optimizer:
    def __init__(
        self, parameters: Iterable[Tensor], eps: float, max_norm: float | None, ranks: Ranks = ALONE
    ) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.eps, self.max_norm, self.ranks = eps, max_norm, ranks
        sizes = [p.numel() for p in self.parameters]
        device = self.parameters[0].device if self.parameters else None
        self._sums = torch.zeros(sum(sizes) + 2, device=device)  # gradient, loss, count of rows
        self._change = torch.zeros(sum(sizes), device=device)
        self._changes = [
            part.view(p.shape)
            for part, p in zip(self._change.split(sizes), self.parameters, strict=True)
        ]
        self._log_betas = torch.tensor(BETAS, dtype=torch.float64, device=device).log().float()
        self.mean, self.square = torch.zeros_like(self._change), torch.zeros_like(self._change)
        self.steps = torch.zeros((), dtype=torch.long, device=device)
        self.diverged = torch.zeros((), dtype=torch.bool, device=device)

    def accumulate(self, loss_sum: Tensor, count: Tensor) -> None:
        """Add the gradient of a loss summed over `count` rows."""
        if not loss_sum.requires_grad:  # a model whose weights are all frozen
            return
        gradients = torch.autograd.grad(loss_sum, self.parameters, materialize_grads=True)
        self._sums += torch.cat([x.reshape(-1) for x in (*gradients, loss_sum.detach(), count)])

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> Tensor:
        """Step along the mean of what was accumulated on all ranks. Returns the gradient's norm."""
        sums = self.ranks.sum(self._sums)
        count = sums[-1]
        gradient = sums[:-2] / count.clamp(min=1)
        norm = torch.linalg.vector_norm(gradient)
        finite = (norm + sums[-2]).isfinite()
        self.diverged |= ~finite
        go = finite & (count > 0)
        if self.max_norm is not None:
            gradient *= (self.max_norm / (norm + 1e-6)).clamp(max=1)
        gradient = torch.where(go, gradient, 0.0)

        self.steps += go
        mean_rate, square_rate = -(self._log_betas * go).expm1()  # 1 - beta, or 0 to stand still
        mean_bias, square_bias = -(self._log_betas * self.steps.clamp(min=1)).expm1()
        self.mean.lerp_(gradient, mean_rate)
        self.square.lerp_(gradient.square_(), square_rate)
        denominator = (self.square / square_bias).sqrt_().add_(self.eps)
        torch.div(self.mean * (go * lr / mean_bias), denominator, out=self._change)
        if self.parameters:
            torch._foreach_sub_(self.parameters, self._changes)
        sums.zero_()
        return norm

    def state(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "square": self.square, "steps": self.steps}
