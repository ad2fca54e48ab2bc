"""How a rollout is cut into chunks, and chunks are dealt into minibatches.

A chunk is `chunk` consecutive steps of one environment, with all its agents. Feed-forward models
have chunks of one step. For the actor of a large team, a chunk is of one agent. Every shape is
fixed: what does not divide is padded and masked.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil
from typing import TypeVar

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo.trees import tree_map

T = TypeVar("T")
WORTH_A_PASS = 1 / 32  # of `block_steps`: the work that costs as much as the calls of one more pass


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
    def counts(self) -> list[int]:
        """How many chunks are whole, and how many the rollout's end cuts short, if any."""
        whole = self.length // self.chunk * self.envs
        return [count for count in (whole, self.chunks - whole) if count]

    @property
    def minibatch_chunks(self) -> int:
        return sum(ceil(count / self.minibatches) for count in self.counts)

    @property
    def blocks(self) -> int:
        """How many a minibatch needs to keep within `block_steps`."""
        return sum(self._blocks_for(*run) for run in self._runs())

    def by_agent(self, agents: int) -> "Chunking":
        """For tensors from `agents_apart`, in which each agent stands for an environment."""
        return replace(self, envs=self.envs * agents, block_steps=self.block_steps * agents)

    def epochs(
        self, count: int, generator: torch.Generator, shares: int = 1
    ) -> Iterator[list[Minibatch]]:
        """The minibatches of each epoch, shuffled anew unless there is only one."""
        if self.minibatches == 1:
            yield from [self.in_order(generator.device, shares)] * count
            return
        shuffled = partial(torch.randperm, generator=generator, device=generator.device)
        for _ in range(count):
            yield self._deal(shuffled, shares)

    def in_order(self, device: torch.device, shares: int = 1) -> list[Minibatch]:
        return self._deal(partial(torch.arange, device=device), shares)

    def _deal(self, order: Callable[[int], Tensor], shares: int) -> list[Minibatch]:
        """Every minibatch gets its part of the whole chunks, and then of the short ones.

        Every step is valid in exactly one block.
        """
        hands = [_hands(order(count), self.minibatches) for count in self.counts]
        chunks, real = hands[0]  # [minibatches, n]
        for short, real_short in hands[1:]:  # from the other end, so that no minibatch is empty
            chunks = torch.cat([chunks, short.flip(0) + self.counts[0]], 1)
            real = torch.cat([real, real_short.flip(0)], 1)
        offsets = torch.arange(self.chunk, device=chunks.device)[:, None]
        times = (chunks // self.envs * self.chunk)[:, None] + offsets  # [minibatches, chunk, n]
        padded = self.length % self.chunk or self.chunks % self.minibatches
        valid = ((times < self.length) & real[:, None])[..., None]
        rows = times.clamp(max=self.length - 1) * self.envs + (chunks % self.envs)[:, None]
        spans = self._spans(shares)
        return [
            [
                Block(chunks[i, n], rows[i, :steps, n], valid[i, :steps, n] if padded else None)
                for steps, n in spans
            ]
            for i in range(self.minibatches)
        ]

    def _runs(self) -> list[tuple[int, int]]:
        """How many of a minibatch's chunks pass through a network with how many steps.

        The short chunks are padded to the others' length, unless that would cost more than a pass
        of their own.
        """
        total, rest = self.minibatch_chunks, self.length % self.chunk
        whole = ceil(self.counts[0] / self.minibatches)
        if (total - whole) * (self.chunk - rest) >= WORTH_A_PASS * self.block_steps:
            return [(whole, self.chunk), (total - whole, rest)]
        return [(total, self.chunk)]

    def _blocks_for(self, count: int, steps: int) -> int:
        return ceil(count / max(1, self.block_steps // steps))

    def _spans(self, shares: int) -> list[tuple[int, slice]]:
        """Each block's steps, and its place. One of whole chunks is cut further into `shares`."""
        spans, start = [], 0
        for count, steps in self._runs():
            blocks = min(self._blocks_for(count, steps) * (1 if start else shares), count)
            edges = [start + count * i // blocks for i in range(blocks + 1)]
            spans += [(steps, slice(a, b)) for a, b in pairwise(edges)]
            start += count
        return spans


def deal_epochs(
    chunkings: dict[T, Chunking], count: int, generator: torch.Generator, shares: int
) -> Iterator[list[dict[T, Minibatch]]]:
    """For each epoch and optimiser step, each network's minibatch.

    Networks with the same chunking get the same one. One with too few chunks ends its epoch early.
    """
    epochs = {x: x.epochs(count, generator, shares) for x in chunkings.values()}
    for _ in range(count):
        dealt = {x: next(epoch) for x, epoch in epochs.items()}
        yield [
            {net: dealt[x][i] for net, x in chunkings.items() if i < x.minibatches}
            for i in range(max(x.minibatches for x in dealt))
        ]


def agents_apart(tree: T) -> T:
    """From `[T, B, A, ...]` to `[T, B x A, 1, ...]`."""
    return tree_map(lambda x: x.flatten(1, 2).unsqueeze(2), tree)


def _hands(order: Tensor, hands: int) -> tuple[Tensor, Tensor]:
    """Deal like cards, so that no hand is more than one short. Also says which are no padding."""
    places = torch.arange(ceil(len(order) / hands) * hands, device=order.device)
    places = places.view(-1, hands).T.contiguous()
    return order[places % len(order)], places < len(order)
