"""Joining the other ranks, when `torchrun` started this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from mappo.ranks import Ranks


@contextmanager
def process_group(device: str) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield Ranks()
        return
    cuda = device != "cpu" and torch.cuda.is_available()
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo")
    yield Ranks.current()
    dist.destroy_process_group()  # not after a failure, when it could wait for a lost rank
