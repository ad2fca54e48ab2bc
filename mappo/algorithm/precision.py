"""TF32 for the networks alone: a task's physics and the statistics keep full precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def tensor_cores(tf32: bool | None) -> Iterator[None]:
    """Turn TF32 on or off in cuBLAS and cuDNN, and put it back. None leaves it alone."""
    if tf32 is None:
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    switches: list[tuple[Any, str, Any]]
    if hasattr(cudnn, "conv"):  # newer torch, which refuses the old switch once the new one is set
        value = "tf32" if tf32 else "ieee"
        switches = [(owner, "fp32_precision", value) for owner in (matmul, cudnn.conv)]
    else:
        switches = [(owner, "allow_tf32", tf32) for owner in (matmul, cudnn)]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    try:
        for switch in switches:
            setattr(*switch)
        yield
    finally:
        for switch in before:
            setattr(*switch)
