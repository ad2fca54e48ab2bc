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

from mappo.trees import tree_map

T = TypeVar("T")


@dataclass(frozen=True)
class Block:
    """Some chunks, side by side on the axis B. A minibatch is one block or several."""

    chunks: Tensor  # [n] into the flattened [chunks per environment, B]
    rows: Tensor  # [chunk, n] into the flattened [T, B]
    valid: Tensor  # [chunk, n, 1] false on padding
    padded: bool = True  # whether any of `valid` can be false
    start: int | None = None  # its first chunk, if the others follow as they lie in the rollout

    def steps(self, tree: T) -> T:
        """From `[T, B, ...]` to `[chunk, n, ...]`."""
        axes, rows = self.rows.shape, self.rows.flatten()
        if self.start is not None:
            span, length = slice(self.start, self.start + axes[1]), axes[0]
            return tree_map(
                lambda x: x.flatten(0, 1).unflatten(0, (length, -1))[:, span].contiguous(), tree
            )
        return tree_map(lambda x: x.flatten(0, 1).index_select(0, rows).unflatten(0, axes), tree)

    def memory(self, tree: T) -> T:
        """From `[chunks per environment, B, ...]` to `[n, ...]`."""
        return tree_map(lambda x: x.flatten(0, 1).index_select(0, self.chunks), tree)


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
        """Per minibatch."""
        return ceil(self.minibatch_chunks / max(1, self.block_steps // self.chunk))

    @property
    def in_order(self) -> bool:
        """Whether the one minibatch is the rollout as it lies."""
        return self.minibatches == 1 and self.chunk in (1, self.length)

    def epochs(self, count: int, generator: torch.Generator) -> Iterator[tuple[list[Block], bool]]:
        """Each minibatch of each epoch, and whether that epoch is the last."""
        for epoch in range(count):
            if epoch == 0 or self.minibatches > 1:  # a single one is the same every time
                minibatches = self.epoch(generator)
            yield from ((blocks, epoch == count - 1) for blocks in minibatches)

    def epoch(self, generator: torch.Generator) -> list[list[Block]]:
        """Each minibatch as its blocks. Every step of the rollout is valid in exactly one."""
        device = generator.device
        if self.minibatches == 1:
            order = torch.arange(self.chunks, device=device)
        else:
            order = torch.randperm(self.chunks, generator=generator, device=device)
        # Dealt like cards, so that no minibatch is more than one chunk short.
        places = torch.arange(self.minibatch_chunks * self.minibatches, device=device)
        places = places.view(-1, self.minibatches).T
        chunks = order[places % self.chunks]  # [minibatches, n]
        offsets = torch.arange(self.chunk, device=device)[:, None]
        times = (chunks // self.envs * self.chunk)[:, None] + offsets  # [minibatches, chunk, n]
        valid = (times < self.length) & (places < self.chunks)[:, None]
        rows = times.clamp(max=self.length - 1) * self.envs + (chunks % self.envs)[:, None]

        padded = bool(self.length % self.chunk or self.chunks % self.minibatches)
        edges = [self.minibatch_chunks * i // self.blocks for i in range(self.blocks + 1)]

        def block(minibatch: int, start: int, stop: int) -> Block:
            return Block(
                chunks[minibatch, start:stop].contiguous(),
                rows[minibatch, :, start:stop].contiguous(),
                valid[minibatch, :, start:stop, None].contiguous(),
                padded,
                start if self.in_order else None,
            )

        return [[block(i, *span) for span in pairwise(edges)] for i in range(self.minibatches)]
