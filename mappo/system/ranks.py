"""The processes that train one run together. A single process is the rank 0 of 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mappo.errors import RunError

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

    def sum(self, tensor: Tensor) -> Tensor:
        """Add `tensor` up over the ranks, in place. Send sums and counts, never means."""
        if self.size > 1:
            with self._contact():
                dist.all_reduce(tensor)
        return tensor

    def copy_first(self, tensor: Tensor) -> None:
        """Make `tensor` what it is on rank 0."""
        if self.size > 1:
            with self._contact():
                first = tensor.contiguous()
                dist.broadcast(first, 0)
            tensor.copy_(first)

    def any(self, flags: list[bool], device: torch.device) -> list[bool]:
        """For each flag, whether any rank has raised it."""
        if self.size == 1:
            return flags
        return [bool(x) for x in self.sum(torch.tensor(flags, device=device).int()).tolist()]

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
            yield
        except RuntimeError as error:
            raise RunError(
                f"Rank {self.rank} lost contact with another rank, whose own output says why it "
                f"stopped. ({error})"
            ) from error


ALONE = Ranks()
