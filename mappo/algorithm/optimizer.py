"""Adam, with Muon for the hidden layers, on one flat gradient.

This is not `torch.optim`, because a step must be skipped without asking the host: when a group has
no rows in a minibatch, when a weight got no gradient, or when the gradient is not finite. The flat
gradient is also the one message that ranks exchange per step.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from mappo.algorithm import muon

BETA_1, BETA_2 = 0.9, 0.999
NEGLIGIBLE = 1e-30  # a moment that decayed further would become a slow denormal number


class Optimizer:
    def __init__(self, eps: float, max_norm: float | None, device: torch.device) -> None:
        self.eps, self.max_norm, self.device = eps, max_norm, device
        self.steps = torch.zeros((), dtype=torch.long, device=device)
        self.non_finite = torch.zeros((), dtype=torch.bool, device=device)  # in any step so far
        self.parameters: list[Tensor] = []  # those that train now
        self.mean = self.square = self.counts = torch.zeros(0, device=device)
        self._sizes: list[int] = []
        self._known: list[tuple[int, torch.Size, bool]] | None = None

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """From now on, train those of `parameters` that require a gradient.

        One that trained before keeps its moments. A new or a thawed one starts without any.
        """
        parameters = list(parameters)
        if (known := [(id(p), p.shape, p.requires_grad) for p in parameters]) == self._known:
            return
        moments = zip(self._split(self.mean), self._split(self.square), self.counts, strict=True)
        before = dict(zip(self.parameters, moments, strict=True))
        self._known, self.parameters = known, [p for p in parameters if p.requires_grad]
        self._sizes = [p.numel() for p in self.parameters]
        self.hidden_weights: set[Tensor] | None = None  # the learner names those that take Muon
        self.trained = torch.tensor([x[2] for x in known], dtype=torch.bool, device=self.device)

        owner = np.repeat(np.arange(len(self._sizes)), self._sizes)  # each entry's parameter
        self._owner = torch.as_tensor(owner, device=self.device)
        size = len(self._owner)
        self.gradient_sum = torch.zeros(size + 2, device=self.device)  # then the loss and the rows
        self.mean, self.square = (torch.zeros(size, device=self.device) for _ in range(2))
        self.counts = torch.zeros(len(self._sizes), device=self.device)  # of each one's steps
        moments = zip(self._split(self.mean), self._split(self.square), self.counts, strict=True)
        for parameter, new in zip(self.parameters, moments, strict=True):
            if parameter in before and before[parameter][0].shape == new[0].shape:
                for mine, old in zip(new, before[parameter], strict=True):
                    mine.copy_(old)

    def gradient(self, loss_sum: Tensor, rows: Tensor) -> Tensor:
        """What to add to `gradient_sum` for a loss that was summed over this many rows."""
        for parameter in self.parameters:
            parameter.grad = None
        if loss_sum.requires_grad and (training := [p for p in self.parameters if p.requires_grad]):
            loss_sum.backward(inputs=training)
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return torch.cat([x.reshape(-1) for x in (*parts, loss_sum.detach(), rows)])

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> Tensor:
        """Step along the mean gradient, and clear it. Returns its norm and a count of 1."""
        loss, rows = self.gradient_sum[-2:]
        gradient = self.gradient_sum[:-2] / rows.clamp(min=1)
        norm = torch.linalg.vector_norm(gradient)
        nan_if_not_finite = (norm + loss) * 0
        should_step = rows > nan_if_not_finite  # false with no rows, and false against NaN
        self.non_finite |= nan_if_not_finite.isnan()
        self.steps += should_step
        self.gradient_sum.zero_()
        if self.max_norm is not None:
            gradient /= (norm / self.max_norm).clamp(min=1)
        gradient.nan_to_num_().mul_(should_step)

        # A parameter whose gradient is all zero keeps its value, its moments and its count.
        moves = torch.zeros_like(self.counts).index_add_(0, self._owner, gradient.abs()).sign()
        self.counts += moves
        moving, counts = self._per_entry(moves), self.counts.clamp(min=1)
        self.mean.lerp_(gradient, (1 - BETA_1) * moving)
        self.square.lerp_(gradient * gradient, (1 - BETA_2) * moving)
        for moment in (self.mean, self.square):
            torch.hardshrink(moment, NEGLIGIBLE, out=moment)
        adam = self.mean / ((self.square / self._per_entry(1 - BETA_2**counts)).sqrt() + self.eps)

        rates = moves * lr
        adam_rates = rates / (1 - BETA_1**counts)
        each = zip(self.parameters, self._split(self.mean), self._split(adam), strict=True)
        for i, (parameter, momentum, direction) in enumerate(each):
            rate, size = adam_rates[i], 1.0
            if self.hidden_weights and parameter in self.hidden_weights:
                rate, (direction, size) = (
                    rates[i],
                    muon.direction(momentum.view(len(parameter), -1)),
                )
            parameter.addcmul_(direction.reshape(parameter.shape), rate, value=-size)
        return torch.stack([norm, torch.ones_like(norm)])

    def state(self) -> dict[str, Tensor]:
        names = ("mean", "square", "steps", "counts", "trained")
        return {name: getattr(self, name) for name in names}

    def _split(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split(self._sizes) if self._sizes else ()

    def _per_entry(self, per_parameter: Tensor) -> Tensor:
        return per_parameter.index_select(0, self._owner)
