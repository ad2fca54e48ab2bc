"""Muon (Jordan et al. 2024): a weight matrix steps along its momentum, orthogonalised.

Adam scales each weight alone, so a few strong directions still fill a matrix's step. Here all
directions move about equally far, which takes fewer samples to learn the same.
"""

import torch
from torch import Tensor

STEP_SIZE = 0.5  # the root mean square of a step, as a share of the learning rate
NARROWEST = 9  # matrices with a shorter side, such as most heads, are left to Adam
# Each round maps every singular value s to a s + b s^3 + c s^5, which pulls it towards 1.
ROUNDS = ((3.4445, -4.7750, 2.0315),) * 4


def suits(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= NARROWEST


def orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values near 1."""
    if len(matrix) > matrix.shape[1]:  # the Gram matrix is cheaper on the short side
        return orthogonalized(matrix.t()).t()
    x = matrix / torch.linalg.vector_norm(matrix).add_(1e-12)
    for a, b, c in ROUNDS:
        gram = x @ x.t()
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
