"""State that torch keeps for the whole process. The library borrows it, and puts it back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GLOBAL_STREAMS = threading.RLock()  # held by whoever seeds them, or needs them left alone


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


@contextmanager
def borrowed_torch_stream(device: torch.device | None = None) -> Iterator[None]:
    """Seed or draw freely inside. Afterwards the CPU's stream, and a GPU's, are as they were."""
    gpus = [device] if device and device.type == "cuda" else []
    with GLOBAL_STREAMS, torch.random.fork_rng(gpus):
        yield


def products_keep_float32() -> bool:
    """Whether a float32 product on the CPU leaves its factors unrounded, as torch is set now."""
    x = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return torch.equal(x @ torch.eye(256, dtype=x.dtype, device="cpu"), x)


def inside_func_transform() -> bool:
    """Under `torch.func.grad` or `vmap`, which cannot take a hand-written backward pass of ours."""
    return torch._C._are_functorch_transforms_active()
