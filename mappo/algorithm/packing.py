"""An actor's minibatch without the agents that never act in it, such as the dead and the waiting.

The minibatch and its gradient stay the same. Its other agents are packed into blocks of one shape,
whose number changes. Counting them reads the device, so this is for a CPU.
"""

from dataclasses import dataclass
from itertools import groupby
from math import ceil

import torch
from torch import Tensor

from mappo.algorithm.minibatches import Block, Chunking, Minibatch
from mappo.trees import tree_map

PIECES = 8  # of a full minibatch; on average half of the last one is padding
SMALLEST_PIECE = 1 / 16  # of `block_steps`; smaller ones do not pay for their calls
MOST_ACTING = 0.85  # with more agents acting, the padding takes what packing gives


@dataclass(frozen=True)
class Packing:
    acting: Tensor  # [T, B, A]
    size: int  # agents side by side in each block

    def blocks(self, minibatch: Minibatch) -> Minibatch:
        """For tensors from `agents_apart`. There is at least one, for the metrics."""
        alike = groupby(minibatch, key=lambda block: len(block.rows))
        return [x for _, blocks in alike for x in self._packed(list(blocks))]

    def _packed(self, blocks: list[Block]) -> list[Block]:
        agents = self.acting.shape[2]
        chunks, rows = torch.cat([x.chunks for x in blocks]), torch.cat([x.rows for x in blocks], 1)
        acting = torch.cat([x.without_padding(x.steps(self.acting)) for x in blocks], 1)
        found = acting.any(0).flatten().nonzero()[:, 0]  # into [n, A]
        places = found.new_zeros(max(1, ceil(len(found) / self.size)) * self.size)
        places[: len(found)] = found
        n, agent = places // agents, places % agents
        valid = acting[:, n, agent]
        valid[:, len(found) :] = False
        whole = chunks[n] * agents + agent, rows[:, n] * agents + agent, valid
        pieces = tree_map(lambda x: x.unflatten(-1, (-1, self.size)).movedim(-2, 0), whole)
        chunks, rows, valid = (x.clone(memory_format=torch.contiguous_format) for x in pieces)
        return [Block(*piece) for piece in zip(chunks, rows, valid[..., None], strict=True)]


def packing_that_pays(chunking: Chunking, acting: Tensor, shares: int) -> Packing | None:
    steps = chunking.minibatch_chunks * chunking.chunk
    pieces = min(PIECES, int(steps / (SMALLEST_PIECE * chunking.block_steps)))
    if pieces < PIECES // 2:
        return None
    by_chunk = (
        torch.stack([x.any(0) for x in acting.split(chunking.chunk)])
        if chunking.chunk > 1
        else acting
    )
    if by_chunk.count_nonzero() > MOST_ACTING * by_chunk.numel():
        return None
    pieces = max(pieces, chunking.blocks * shares)  # which keeps to `block_steps`
    return Packing(acting, ceil(chunking.minibatch_chunks * acting.shape[2] / pieces))
