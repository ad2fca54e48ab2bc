"""Adam, with Muon for the hidden layers, on one flat gradient.

This is not `torch.optim`, because a step must be skipped without asking the host: when a group has
no rows in a minibatch, when a weight got no gradient, or when the gradient is not finite. The flat
gradient is also the one message that ranks exchange per step.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from mappo.algorithm import muon
from mappo.models.replayable import replayable

BETA_1, BETA_2 = 0.9, 0.999
NEGLIGIBLE = 1e-30  # a moment that decayed further would become a slow denormal number


@replayable
class Optimizer:
    def __init__(
        self,
        eps: float,
        max_norm: float | None,
        device: torch.device,
        also: "Optimizer | None" = None,  # whose parameters get a gradient from the same losses
        decay: float = 0.0,  # the share that a step takes off each matrix, per unit of its rate
    ) -> None:
        self.eps, self.max_norm, self.device, self.also = eps, max_norm, device, also
        self.decay = decay
        self.steps = torch.zeros((), dtype=torch.long, device=device)
        self.non_finite = torch.zeros((), dtype=torch.bool, device=device)  # in any step so far
        self.parameters: list[Tensor] = []  # those that train now
        self.gradient_sum = self.mean = self.square = self.counts = torch.zeros(0, device=device)
        self._betas = torch.tensor([[BETA_1], [BETA_2]], device=device)
        self._shares = torch.tensor([[1 - BETA_1], [1 - BETA_2]], device=device)
        self._sizes: list[int] = []
        self._known: list[tuple[int, torch.Size, bool]] | None = None

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """From now on, train those of `parameters` that require a gradient.

        One that trained before keeps its moments. A new or a thawed one starts without any.
        """
        parameters = list(parameters)
        if (known := [(id(p), p.shape, p.requires_grad) for p in parameters]) == self._known:
            return
        before = self.moments()
        self._known, self.parameters = known, [p for p in parameters if p.requires_grad]
        self._sizes = [p.numel() for p in self.parameters]
        self.hidden_weights: set[Tensor] | None = None  # the learner names those that take Muon
        self.trained = torch.tensor([x[2] for x in known], dtype=torch.bool, device=self.device)

        size = sum(self._sizes)
        self._ends = torch.tensor([0, *accumulate(self._sizes)], device=self.device)
        self.gradient_sum = torch.zeros(size + 2, device=self.device)  # then the loss and the rows
        self._moments = torch.zeros(2, size, device=self.device)
        self.mean, self.square = self._moments
        self.counts = torch.zeros(len(self._sizes), device=self.device)  # of each one's steps
        for parameter, new in self.moments().items():
            if parameter in before and before[parameter][0].shape == new[0].shape:
                for mine, old in zip(new, before[parameter], strict=True):
                    mine.copy_(old)

    def moments(self) -> dict[Tensor, tuple[Tensor, ...]]:
        """Views of each parameter's two moments and its count of steps."""
        moments = zip(self._split(self.mean), self._split(self.square), self.counts, strict=True)
        return dict(zip(self.parameters, moments, strict=True))

    def gradient(self, loss_sum: Tensor, rows: Tensor) -> Tensor:
        """What to `add` for a loss that was summed over this many rows."""
        return gradients(loss_sum, {self: (loss_sum, rows)})[0]

    def add(self, gradient: Tensor) -> None:
        start = len(gradient) - len(self.gradient_sum)
        self.gradient_sum += gradient[start:] if start else gradient
        if self.also and start:
            self.also.gradient_sum += torch.cat([gradient[:start], gradient[-2:]])

    def sums(self) -> dict[Tensor, Tensor]:
        """Views of each parameter's part of `gradient_sum`."""
        return dict(zip(self.parameters, self._split(self.gradient_sum[:-2]), strict=True))

    @torch.no_grad()
    def step_with(self, optimizer: torch.optim.Optimizer, share: Tensor | float) -> Tensor:
        """As `step`, by an optimiser of the user's, at this share of its learning rates."""
        gradient = torch.empty_like(self.mean)
        norm, groups = self._take_gradient(gradient), optimizer.param_groups
        moves, rates = self._any_entry(gradient).tolist(), [group["lr"] for group in groups]
        try:
            for p, x, on in zip(
                self.parameters, self._like_parameters(gradient), moves, strict=True
            ):
                p.grad = x if on else None
            for group in groups:
                group["lr"] = group["lr"] * float(share)
            optimizer.step()
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            for parameter in self.parameters:
                parameter.grad = None
        return norm

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> Tensor:
        """Step along the mean gradient, and clear it. Returns its norm."""
        gradient, squared = both = torch.empty_like(self._moments)
        norm = self._take_gradient(gradient)
        torch.mul(gradient, gradient, out=squared)
        # A parameter whose gradient is all zero keeps its value, its moments and its count.
        moves = self._any_entry(gradient)
        self.counts += moves
        moving = self._per_entry(moves)
        self._moments.lerp_(both, self._shares * moving)
        torch.hardshrink(self._moments, NEGLIGIBLE, out=self._moments)

        corrections = 1 - self._betas ** self.counts.clamp(min=1)
        mean, square = torch.div(self._moments, self._per_entry(corrections), out=both)
        change = mean.div_(square.sqrt_().add_(self.eps))  # Adam's, per unit of learning rate
        changes, momenta = self._like_parameters(change), self._like_parameters(self.mean)
        hidden = [i for i, p in enumerate(self.parameters) if p in (self.hidden_weights or ())]
        muon.write_directions([momenta[i] for i in hidden], [changes[i] for i in hidden])
        for parameter, own in zip(self.parameters, changes, strict=True):
            if self.decay and parameter.dim() > 1:
                own.add_(parameter, alpha=self.decay)
        change *= moving.mul_(lr)
        if self.parameters:
            torch._foreach_sub_(self.parameters, changes)
        return norm

    def _take_gradient(self, gradient: Tensor) -> Tensor:
        """Write the clipped mean gradient, or zeros if anything is not finite. Returns its norm."""
        loss, rows = self.gradient_sum[-2:]
        torch.div(self.gradient_sum[:-2], rows.clamp(min=1), out=gradient)
        norm = torch.linalg.vector_norm(gradient)
        nan_if_not_finite = (norm + loss) * 0
        self.non_finite.logical_or_(nan_if_not_finite)
        self.steps += rows > nan_if_not_finite  # false with no rows, and false against NaN
        self.gradient_sum.zero_()
        excess = nan_if_not_finite.add(norm, alpha=1 / (self.max_norm or inf)).clamp(min=1)
        gradient.div_(excess).nan_to_num_()
        return norm

    def state(self) -> dict[str, Tensor]:
        names = ("mean", "square", "steps", "counts", "trained")
        return {name: getattr(self, name) for name in names}

    def _split(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split(self._sizes) if self._sizes else ()

    def _per_entry(self, per_parameter: Tensor) -> Tensor:
        columns = per_parameter.split(1, -1)
        spread = [x.expand(*x.shape[:-1], n) for x, n in zip(columns, self._sizes, strict=False)]
        return torch.cat(spread, -1) if spread else per_parameter

    def _any_entry(self, flat: Tensor) -> Tensor:
        """1 for each parameter with an entry that is not 0, and 0 for the others."""
        so_far = pad(flat != 0, (1, 0)).cumsum(0, dtype=torch.int32)
        return so_far.index_select(0, self._ends).diff().sign().float()

    def _like_parameters(self, flat: Tensor) -> list[Tensor]:
        return [x.view(p.shape) for x, p in zip(self._split(flat), self.parameters, strict=True)]


@replayable
def gradients(total: Tensor, losses: Mapping[Optimizer, tuple[Tensor, Tensor]]) -> list[Tensor]:
    """What each optimiser should `add` after one backward pass. Each has a loss and its rows."""
    also = next(iter(losses)).also
    each = [list(optimizer.parameters) for optimizer in losses]
    each[0][:0] = also.parameters if also else []
    parameters = [p for own in each for p in own]
    for parameter in parameters:
        parameter.grad = None
    if total.requires_grad and (training := [p for p in parameters if p.requires_grad]):
        total.backward(inputs=training)
    found = []
    for own, (loss, rows) in zip(each, losses.values(), strict=True):
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in own]
        found.append(torch.cat([x.reshape(-1) for x in (*parts, loss.detach(), rows)]))
        for parameter in own:  # one that several hold has its whole gradient with the first
            parameter.grad = None
    return found
