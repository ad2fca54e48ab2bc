"""The processes that train one run together. A single process is the rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mappo.errors import RunError
from mappo.system import heartbeat

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        """The ranks of torch's default process group, if one has been started."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def take_gpu(self, device: str) -> None:
        """Make this rank's GPU the current one, which a plain "cuda" and all of NCCL then use."""
        if self.size == 1 or not torch.cuda.is_available():
            return
        if device == "cpu" and carrier("cpu", dist.get_backend_config()) == "cpu":
            return
        bound = getattr(dist.group.WORLD, "bound_device_id", None)  # the group's `device_id`
        current, gpus = torch.cuda.current_device(), torch.cuda.device_count()
        local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        gpu = rank_gpu(device, bound.index if bound else current or None, local_rank, gpus)
        if gpu < gpus:  # one that is missing is refused where the device is resolved
            torch.cuda.set_device(gpu)

    def sum(self, tensor: Tensor) -> Tensor:
        """Add `tensor` up over the ranks, in place. Send sums and counts, never means."""
        return self._reduce(tensor, "SUM")

    def max(self, tensor: Tensor) -> Tensor:
        """Make each entry of `tensor` the largest that it is on any rank."""
        return self._reduce(tensor, "MAX")

    def _reduce(self, tensor: Tensor, how: str) -> Tensor:
        if self.size > 1:
            total = _sendable(tensor)
            with self._contact():
                dist.all_reduce(total, getattr(dist.ReduceOp, how))
            if total is not tensor:
                tensor.copy_(total)
        return tensor

    def copy_first(self, tensor: Tensor) -> None:
        """Make `tensor` what it is on rank 0."""
        if self.size > 1 and tensor.numel():
            first = _sendable(tensor)
            with self._contact():  # as bytes, since no backend knows every dtype
                dist.broadcast(first.as_strided([first.numel()], [1]).view(torch.uint8), 0)
            tensor.copy_(first)

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        if self.size == 1:
            return flags
        return [bool(x) for x in self.sum(torch.tensor(flags, device="cpu").int()).tolist()]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._contact():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            with heartbeat.waiting():
                yield
        except RuntimeError as error:
            if str(error).startswith("CUDA error"):  # of this rank's own earlier work
                raise
            raise RunError(
                f"Rank {self.rank} lost contact with another rank, whose own output says why it "
                f"stopped. ({error})"
            ) from error


ALONE = Ranks()


def rank_gpu(device: str, chosen: int | None, local_rank: int, gpus: int) -> int:
    """The GPU that `device` names, or else the one `chosen` through torch, or else the rank's."""
    if ":" in device:
        return int(device.partition(":")[2])
    # A scheduler may show each rank only its own GPU, which is then number 0.
    return local_rank % gpus if chosen is None else chosen


def carrier(kind: str, backends: str) -> str:
    """The kind of device from which `backends`, such as "cuda:nccl", send a tensor of `kind`."""
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    return kind if kind in kinds else kinds[0]


def _sendable(tensor: Tensor) -> Tensor:
    """`tensor` itself if the process group can send it, and otherwise a copy that it can."""
    kind = carrier(tensor.device.type, dist.get_backend_config())
    return (tensor if kind == tensor.device.type else tensor.to(kind)).contiguous()
