"""Generalised advantage estimation, for agents that end, are cut short, or wait their turn."""

from math import inf

import torch
from torch import Tensor

from mappo.models.moments import masked_moments, spread
from mappo.models.replayable import replayable
from mappo.spec import Outcome
from mappo.system.ranks import ALONE, Ranks


@replayable
def gae(
    outcome: Outcome,  # [T, B, A]
    live: Tensor,  # [T, B, A]
    values: Tensor,  # [T + 1, B, A]
    final_values: Tensor,  # [T, B, A] read only where truncated
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """The advantages `[T, B, A]`, zero where not live. Adding `values[:-1]` gives the targets.

    A tick after which a slot waits has gamma = lambda = 1. The values in between then cancel,
    which leaves exactly the GAE over that slot's own decisions.
    """
    following = torch.where(outcome.truncated, final_values, values[1:])
    following = torch.where(outcome.terminated, 0.0, following)
    discounted = torch.where(outcome.waits, following, gamma * following)
    advantages = torch.where(live, outcome.reward + discounted - values[:-1], 0.0)

    goes_on = live & ~(outcome.terminated | outcome.truncated)
    decay = (torch.where(outcome.waits, 1.0, gamma * gae_lambda) * goes_on).unbind()
    rows = advantages.unbind()
    for t in reversed(range(len(rows) - 1)):
        rows[t].addcmul_(decay[t], rows[t + 1])
    return advantages


@replayable
def lifted(advantages: Tensor, acting: Tensor, lift: Tensor, ranks: Ranks = ALONE) -> Tensor:
    """Each slot's advantages times its `lift [A]`, but at most up to those of the loudest slot.

    A callback may have added something to them that does not scale with the rewards.
    """
    loudness = ranks.sum(advantages.where(acting, 0).abs_().sum((0, 1)))
    return advantages * torch.fmin(lift, loudness.amax() / loudness)


@replayable
def standardize(advantages: Tensor, acting: Tensor, ranks: Ranks = ALONE) -> Tensor:
    _, mean, variance = masked_moments(advantages.reshape(-1, 1), acting.flatten(), ranks)
    return (advantages - mean.float()) / spread(mean, variance, otherwise=inf)
