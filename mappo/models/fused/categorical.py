"""The fast path of a categorical's log-probability and entropy, with one backward pass for both.

With p the probabilities and H the entropy, the slopes by the logits are
    log p(a):  one_hot(a) - p          H:  -p (log p + H)
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def log_prob_and_entropy(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For `logits [parts, size, ...]` and `chosen [parts, 1, ...]`, each summed over the parts."""
    return _Both.apply(logits, chosen)


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        log_p = logits.log_softmax(1)
        p = logits.softmax(1)  # quicker than exp
        entropy = (p * log_p).sum(1, keepdim=True).neg_()
        ctx.save_for_backward(log_p, p, entropy, chosen)
        return log_p.gather(1, chosen).sum((0, 1)), entropy.sum((0, 1))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_log_prob: Tensor, by_entropy: Tensor) -> tuple[Tensor, None]:
        log_p, p, entropy, chosen = ctx.saved_tensors
        shared = torch.addcmul(by_log_prob, entropy, by_entropy).neg_()
        grad = torch.addcmul(shared, log_p, by_entropy, value=-1).mul_(p)
        return grad.scatter_add_(1, chosen, by_log_prob.expand_as(chosen)), None
