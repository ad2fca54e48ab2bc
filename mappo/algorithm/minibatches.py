"""How a rollout is cut into chunks, and chunks are dealt into minibatches.

A chunk is `chunk` consecutive steps of one environment, with all its agents. Feed-forward models
have chunks of one step. Every shape is fixed: what does not divide is padded and masked.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import TypeVar

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo.trees import tree_map

T = TypeVar("T")


@replayable
@dataclass(frozen=True)
class Block:
    """The chunks of one backward pass, side by side on the axis B."""

    chunks: Tensor  # [n] indices into the flattened [chunks per environment, B]
    rows: Tensor  # [chunk, n] indices into the flattened [T, B]
    valid: Tensor | None  # [chunk, n, 1] false on padding, if there is any

    def without_padding(self, mask: Tensor) -> Tensor:
        return mask if self.valid is None else mask & self.valid

    def steps(self, tree: T) -> T:
        """From `[T, B, ...]` to `[chunk, n, ...]`."""
        axes, rows = self.rows.shape, self.rows.flatten()
        return tree_map(lambda x: x.flatten(0, 1).index_select(0, rows).unflatten(0, axes), tree)

    def memory(self, tree: T) -> T:
        """From `[chunks per environment, B, ...]` to `[n, ...]`."""
        return tree_map(lambda x: x.flatten(0, 1).index_select(0, self.chunks), tree)


Minibatch = list[Block]  # the gradients of its blocks add up to one optimiser step


@replayable
@dataclass(frozen=True)
class Chunking:
    length: int
    envs: int
    chunk: int
    wanted_minibatches: int
    block_steps: int

    @property
    def chunks(self) -> int:
        return ceil(self.length / self.chunk) * self.envs

    @property
    def minibatches(self) -> int:
        return min(self.wanted_minibatches, self.chunks)

    @property
    def minibatch_chunks(self) -> int:
        return ceil(self.chunks / self.minibatches)

    @property
    def blocks(self) -> int:
        """How many a minibatch needs to keep within `block_steps`."""
        return ceil(self.minibatch_chunks / max(1, self.block_steps // self.chunk))

    def epochs(
        self, count: int, generator: torch.Generator, shares: int = 1
    ) -> Iterator[list[Minibatch]]:
        """The minibatches of each epoch, shuffled anew unless there is only one."""
        if self.minibatches == 1:
            yield from [
                self.deal(torch.arange(self.chunks, device=generator.device), shares)
            ] * count
            return
        for _ in range(count):
            order = torch.randperm(self.chunks, generator=generator, device=generator.device)
            yield self.deal(order, shares)

    def deal(self, order: Tensor, shares: int = 1) -> list[Minibatch]:
        """Deal the chunks in this order. Every step is valid in exactly one block.

        Each block that `block_steps` asks for is cut further into `shares`.
        """
        # Dealt like cards, so that no minibatch is more than one chunk short.
        places = torch.arange(self.minibatch_chunks * self.minibatches, device=order.device)
        places = places.view(-1, self.minibatches).T.contiguous()
        chunks = order[places % self.chunks]  # [minibatches, n]
        offsets = torch.arange(self.chunk, device=order.device)[:, None]
        times = (chunks // self.envs * self.chunk)[:, None] + offsets  # [minibatches, chunk, n]
        padded = self.length % self.chunk or self.chunks % self.minibatches
        valid = (times < self.length) & (places < self.chunks)[:, None]
        rows = times.clamp(max=self.length - 1) * self.envs + (chunks % self.envs)[:, None]

        blocks = min(self.blocks * shares, self.minibatch_chunks)
        edges = [self.minibatch_chunks * i // blocks for i in range(blocks + 1)]
        return [
            [
                Block(chunks[i, a:b], rows[i, :, a:b], valid[i, :, a:b, None] if padded else None)
                for a, b in pairwise(edges)
            ]
            for i in range(self.minibatches)
        ]
