"""The global random streams, which all threads of a process share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GLOBAL_STREAMS = threading.RLock()  # held by whoever seeds them, or needs them left alone


@contextmanager
def borrowed_torch_stream(device: torch.device | None = None) -> Iterator[None]:
    """Seed or draw freely inside. Afterwards the CPU's stream, and a GPU's, are as they were."""
    gpus = [device] if device and device.type == "cuda" else []
    with GLOBAL_STREAMS, torch.random.fork_rng(gpus):
        yield
