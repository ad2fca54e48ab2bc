"""The machine's limit: the rate of a large product in the best of torch's float32 kernels."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

Kernel = Callable[[Tensor, Tensor], Tensor]  # of inputs and weights, as in a linear layer

# Of a product's typical entry. Float32 errs by about 1e-6 of it, and TF32 or bfloat16 by over 1e-4.
FLOAT32_ERROR = 2e-5


def best_rate(device: str, threads: int) -> float:
    """FLOP/s. A kernel that rounds to less than float32 does not count."""
    side = 1536 if device == "cpu" else 8192
    inputs, weights = torch.randn(2, side, side, device=device)
    kernels: list[Kernel] = [_blas]
    if device == "cpu" and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        kernels.append(_onednn)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        exact = [kernel for kernel in kernels if is_float32(kernel, inputs, weights)]
        return 2 * side**3 / min(_seconds(kernel, inputs, weights) for kernel in exact)
    finally:
        torch.set_num_threads(before)


def is_float32(kernel: Kernel, inputs: Tensor, weights: Tensor) -> bool:
    exact = inputs[:16].double() @ weights.double().T
    error = kernel(inputs, weights)[:16] - exact
    return bool(error.std() < FLOAT32_ERROR * exact.std())


def _seconds(kernel: Kernel, inputs: Tensor, weights: Tensor) -> float:
    seconds = []
    for _ in range(5):
        began = perf_counter()
        kernel(inputs, weights)[0, 0].item()  # which waits for a GPU
        seconds.append(perf_counter() - began)
    return median(seconds)


def _blas(inputs: Tensor, weights: Tensor) -> Tensor:
    """MKL on an x86 CPU, and cuBLAS on a GPU."""
    return torch.mm(inputs, weights.T)


def _onednn(inputs: Tensor, weights: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weights, None, "none", [], "")
