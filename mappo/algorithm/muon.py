"""Muon (Jordan et al. 2024): a weight matrix steps along its momentum, orthogonalised.

Adam scales each weight alone, so a few strong directions still fill a matrix's step. Here all
directions move about equally far, which takes fewer samples to learn the same.
"""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

STEP_SIZE = 0.5  # the root mean square of a step, as a share of the learning rate
NARROWEST = 9  # matrices with a shorter side, such as most heads, are left to Adam
# Each round maps every singular value s to a s + b s^3 + c s^5, which pulls it towards 1.
ROUNDS, (A, B, C) = 4, (3.4445, -4.7750, 2.0315)


def orthogonalized(matrices: Tensor) -> Tensor:
    """`[n, short, long]` with the same singular vectors, and all but tiny values near 1."""
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).add_(1e-12)
    for _ in range(ROUNDS):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=B, alpha=C), x, beta=A)
    return x


class Stack:
    """Matrices of about one size, padded with zeros, which changes nothing, to share the calls."""

    def __init__(self, momenta: Sequence[Tensor], changes: Sequence[Tensor]) -> None:
        self._momenta, self._changes = list(momenta), list(changes)
        short, long = map(max, zip(*(m.shape for m in momenta), strict=True))
        self._padded = momenta[0].new_zeros(len(momenta), short, long)
        self._parts = [self._padded[i, : len(m), : m.shape[1]] for i, m in enumerate(momenta)]
        sizes = [-STEP_SIZE * m.shape[1] ** 0.5 for m in momenta]
        self._sizes = self._padded.new_tensor(sizes)[:, None, None]

    def write_changes(self, lr: Tensor) -> None:
        torch._foreach_copy_(self._parts, self._momenta)
        torch.mul(orthogonalized(self._padded), self._sizes * lr, out=self._padded)
        torch._foreach_copy_(self._changes, self._parts)


def stacks(momenta: Sequence[Tensor], changes: Sequence[Tensor]) -> list[Stack]:
    """Each parameter's flat momentum and its change. Only the matrices among them are taken."""
    by_size: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = {}
    for momentum, change in zip(momenta, changes, strict=True):
        if change.ndim < 2 or min(len(change), change[0].numel()) < NARROWEST:
            continue
        momentum, change = momentum.view(len(change), -1), change.flatten(1)
        if len(change) > change.shape[1]:  # the Gram matrix is cheaper on the short side
            momentum, change = momentum.T, change.T
        size = tuple(ceil(side / 64) for side in change.shape)
        by_size.setdefault(size, []).append((momentum, change))
    return [Stack(*zip(*pairs, strict=True)) for pairs in by_size.values()]
