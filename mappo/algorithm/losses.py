"""PPO's losses, per row. The learner masks and averages them."""

from math import log

import torch
from torch import Tensor
from torch.nn import functional

from mappo.models.replayable import replayable


@replayable
def policy_loss(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The clipped surrogate, -min(r A, clip(r) A). Clipping caps the gain r A at A + clip |A|."""
    return -(log_ratio.exp() * advantage).clamp(max=advantage.add(advantage.abs(), alpha=clip))


@replayable
def excess_entropy(log_std: Tensor, most_std: float) -> Tensor:
    """What Gaussians' entropy owes to deviations above `most_std`, whose tails are clipped away."""
    return (log_std - log(most_std)).relu().sum(-1)


@replayable
def bounds_loss(mean: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The squared distance of means past their bounds, where clipping leaves them no gradient."""
    return (mean - mean.detach().clamp(low, high)).square().sum(-1)


@replayable
def value_loss(
    value: Tensor, old_value: Tensor | None, target: Tensor, clip: float | None, delta: float | None
) -> Tensor:
    """Half the squared error, or Huber's. With `clip`, the worse of the free and the held value."""

    def error(prediction: Tensor) -> Tensor:
        if delta is None:
            return 0.5 * (prediction - target).square()
        return functional.huber_loss(prediction, target, reduction="none", delta=delta)

    if clip is None or old_value is None:
        return error(value)
    return torch.maximum(error(value), error(value.clamp(old_value - clip, old_value + clip)))


@replayable
def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(old || new) that is never negative."""
    return log_ratio.expm1() - log_ratio


@replayable
def adapt_lr_share(share: Tensor, kl: Tensor, limit: Tensor | float) -> Tensor:
    """The share of its scheduled rate that an actor gets next. KL grows as that rate squared."""
    factor = (limit / kl.clamp(min=1e-12)).sqrt().clamp(0.5, 1.2)
    return (share * factor).clamp(0.01, 1)


@replayable
def adapt_kl_penalty(weight: Tensor, kl: Tensor, target: float) -> Tensor:
    """RLlib's rule: half as much again above twice the target, and half below half of it."""
    return weight * torch.where(kl > 2 * target, 1.5, torch.where(kl < target / 2, 0.5, 1.0))
