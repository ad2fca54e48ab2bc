"""The joint distribution over all parts of an action: one log-probability, so one PPO ratio."""

from dataclasses import dataclass
from math import log, pi

import torch
from torch import Tensor

ILLEGAL = -1e9  # finite, so that 0 x log 0 is 0 and an all-false mask makes no NaN
_LOG_SQRT_2PI = 0.5 * log(2 * pi)


@dataclass(frozen=True)
class Action:
    """An action as sampled, before it is scaled and clipped into its space."""

    discrete: Tensor | None  # [..., parts] each counted from 0
    continuous: Tensor | None  # [..., numbers] in units where finite bounds are -1 and 1


class Distribution:
    """Independent categoricals and Gaussians, from an actor's `outputs [..., logits + means]`.

    `runs` lists the discrete parts as (how many in a row, their size).
    """

    def __init__(
        self,
        outputs: Tensor,
        mask: Tensor | None,
        runs: list[tuple[int, int]],
        log_std: Tensor | None,
    ) -> None:
        self.outputs, self.log_std = outputs, log_std
        widths = [count * size for count, size in runs]
        logits = outputs if log_std is None else outputs[..., : sum(widths)]
        self.mean = None if log_std is None else outputs[..., sum(widths) :]
        if mask is not None:
            logits = torch.where(mask, logits, ILLEGAL)
        # A softmax over a short last axis does not vectorise, so the choices go in front.
        logits = logits.movedim(-1, 0)
        blocks = logits.split(widths) if len(runs) > 1 else [logits] * len(runs)
        self.log_probs = [  # [count, size, ...] each
            block.unflatten(0, run).log_softmax(1) for block, run in zip(blocks, runs, strict=True)
        ]

    def sample(self, generator: torch.Generator | None) -> Action:
        scores = []
        for log_probs in self.log_probs:  # Gumbel's trick, which cannot round to an illegal choice
            noise = torch.empty_like(log_probs).uniform_(1e-20, 1, generator=generator)
            scores.append(log_probs - noise.log_().neg_().log_())
        if self.mean is None or self.log_std is None:
            return Action(_best(scores), None)
        noise = self.mean.new_empty(self.mean.shape).normal_(generator=generator)
        return Action(_best(scores), torch.addcmul(self.mean, noise, self.log_std.exp()))

    def mode(self) -> Action:
        return Action(_best(self.log_probs), self.mean)

    def log_prob(self, action: Action) -> Tensor:
        terms = []
        if action.discrete is not None:
            chosen = action.discrete.movedim(-1, 0).unsqueeze(1)
            counts = [len(log_probs) for log_probs in self.log_probs]
            parts = chosen.split(counts) if len(counts) > 1 else [chosen]
            for log_probs, index in zip(self.log_probs, parts, strict=True):
                each = log_probs.gather(1, index)
                terms.append(each.sum((0, 1)) if len(each) > 1 else each.squeeze((0, 1)))
        if self.mean is not None and self.log_std is not None and action.continuous is not None:
            z = (action.continuous - self.mean) * (-self.log_std).exp()
            terms.append(-0.5 * z.square().sum(-1) - (self.log_std + _LOG_SQRT_2PI).sum())
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [-(p.exp() * p).sum((0, 1)) for p in self.log_probs]
        if self.log_std is not None:
            terms.append((self.log_std + 0.5 + _LOG_SQRT_2PI).sum().expand(self.outputs.shape[:-1]))
        return sum(terms[1:], terms[0])

    def kl(self, new: "Distribution") -> Tensor:
        """KL(self || new), exactly."""
        pairs = zip(self.log_probs, new.log_probs, strict=True)
        terms = [(p.exp() * (p - q)).sum((0, 1)) for p, q in pairs]
        if self.log_std is not None and new.log_std is not None:
            assert self.mean is not None and new.mean is not None
            spread = (2 * self.log_std).exp() + (self.mean - new.mean).square()
            gaussian = new.log_std - self.log_std + 0.5 * spread / (2 * new.log_std).exp() - 0.5
            terms.append(gaussian.sum(-1))
        return sum(terms[1:], terms[0])


def _best(scores: list[Tensor]) -> Tensor | None:
    if not scores:
        return None
    best = [block.max(1).indices for block in scores]  # much faster than argmax on this axis
    return (torch.cat(best) if len(best) > 1 else best[0]).movedim(0, -1)
