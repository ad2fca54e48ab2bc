"""The learner's three stages on tapes, with the networks' passes spread over lanes.

Each minibatch is cut into a share per lane. A share has its own gradient sum, so the result does
not depend on which lane took it, or when.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product
from math import ceil
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from mappo.algorithm import tally as tallies
from mappo.algorithm.batch import Batch
from mappo.algorithm.minibatches import Block, Chunking
from mappo.algorithm.passes import NetworkLearner, Rows
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.schedules import Rates
from mappo.algorithm.tally import Tally
from mappo.models.networks import Networks
from mappo.replay.lanes import Job, run_jobs
from mappo.replay.taped import Tapes
from mappo.trees import tree_map

if TYPE_CHECKING:
    from mappo.algorithm.learner import Learner


LANE_ROWS = 32  # the fewest agents side by side that pay for a lane's own kernel calls
MOST_LANES = 4


def lanes_for(networks: Networks, chunking: Chunking, threads: int) -> int:
    """How many threads each take a share of a minibatch. It divides `threads`."""
    agents = max(len(networks.players[name].group.agents) for name in networks.trained)
    chunks = chunking.minibatch_chunks
    most = max(1, min(MOST_LANES, chunks, chunks * agents // LANE_ROWS))
    return max(lanes for lanes in range(1, most + 1) if threads % lanes == 0)


class TapedUpdate:
    def __init__(self, plain: "Learner", lanes: int) -> None:
        networks, chunking = plain.networks, plain.chunking
        models: list[nn.Module] = [actor.policy for actor in plain.actors.values()]
        models += [networks.critic, networks.value_moments, *filter(None, [networks.state])]
        models += [networks.players[name].featurizer for name in networks.players]
        self.tapes = tapes = Tapes(models)
        steps = min(chunking.block_steps, chunking.minibatch_chunks * chunking.chunk)
        steps = ceil(steps / chunking.chunk / lanes) * chunking.chunk
        self._chunking = replace(chunking, block_steps=steps) if lanes > 1 else chunking
        self._generator, self._lanes = plain.generator, lanes
        # A tape finds these where it left them, so each update copies into them.
        self._rates = Rates(*torch.zeros(3, device="cpu"))
        self._rollout: Rollout | None = None
        self._batch: Batch | None = None

        self._plain = plain
        learners: list[NetworkLearner] = [*plain.actors.values(), plain.critic]
        self._prepare = lambda: plain.prepare(cast(Rollout, self._rollout))
        self._learn_statistics = lambda: plain.learn_statistics(cast(Rollout, self._rollout))
        self._steps: dict[NetworkLearner, Callable[[], Tally]]
        self._steps = {x: partial(x.step, self._rates) for x in learners}
        if plain.ranks.size == 1:  # or else these talk to the other ranks, which no tape can
            self._prepare, self._learn_statistics = (
                tapes(self._prepare),
                tapes(self._learn_statistics),
            )
            # Any lane may take a step, so each has scratch memory of its own.
            self._steps = {x: tapes(step, lane=x) for x, step in self._steps.items()}
        self._passes = {
            (x, lane): (tapes(partial(self._backward, x), lane), tapes(x.measure, lane))
            for x, lane in product(learners, range(lanes))
        }

    def takes(self, rollout: Rollout) -> bool:
        """Whether to use this path. If so, the stages below are given the rollout that it knows."""
        self._rollout = self._rollout or rollout
        settings = [(x.config, x.optimizer.eps, x.optimizer.max_norm) for x in self._steps]
        usable = rollout is self._rollout and torch.is_grad_enabled()
        return usable and self.tapes.review(self._plain.config, *settings)

    def prepare(self, rollout: Rollout) -> tuple[Batch, dict[str, Tensor]]:
        batch, metrics = self._prepare()
        self._batch = self._batch or batch
        if batch is not self._batch:
            tree_map(lambda old, new: old is new or old.copy_(new), self._batch, batch)
        return self._batch, metrics

    def train(
        self, learners: Sequence[NetworkLearner], batch: Batch, rates: Rates, epochs: int
    ) -> Tally:
        tree_map(Tensor.fill_, self._rates, rates)
        minibatches = list(self._chunking.epochs(epochs, self._generator))
        parts = {learner: [Tally() for _ in range(self._lanes)] for learner in learners}
        # One job keeps the plain order, which ranks must agree on and shared weights depend on.
        apart = self._lanes > 1 and not _share_weights(learners)
        jobs = [{learner: part} for learner, part in parts.items()] if apart else [parts]
        run_jobs([self._job(job, minibatches) for job in jobs], self._lanes)
        tally = Tally()
        for share in chain.from_iterable(parts.values()):
            tallies.add(tally, share)
        return tally

    def learn_statistics(self, rollout: Rollout) -> None:
        self._learn_statistics()

    def _job(
        self,
        parts: dict[NetworkLearner, list[Tally]],  # who to train, with a tally for each share
        minibatches: list[tuple[list[Block], bool]],
    ) -> Job:
        def task(
            blocks: list[Block], last_epoch: bool, learner: NetworkLearner, share: int, lane: int
        ) -> None:
            backward, measure = self._passes[learner, lane]
            for block in blocks[share :: self._lanes]:
                gradient, rows = backward(block)
                learner.optimizer.accumulate(gradient, share)
                tallies.add(parts[learner][share], measure(rows) if last_epoch else {})

        for blocks, last_epoch in minibatches:
            pairs = product(parts, range(self._lanes))
            yield [partial(task, blocks, last_epoch, *pair) for pair in pairs]
            for learner, part in parts.items():
                norm = self._steps[learner]()
                tallies.add(part[0], norm if last_epoch else {})

    def _backward(self, learner: NetworkLearner, block: Block) -> tuple[Tensor, Rows]:
        return learner.backward(cast(Batch, self._batch).gather(block), self._rates)


def _share_weights(learners: Sequence[NetworkLearner]) -> bool:
    owned = [{p.untyped_storage().data_ptr() for p in x.optimizer.parameters} for x in learners]
    return len(set().union(*owned)) < sum(map(len, owned))
