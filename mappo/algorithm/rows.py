"""The rows that one network trains on in one update: whole teams, or single agents."""

from dataclasses import dataclass, replace
from typing import Any

from mappo.algorithm.batch import ActorBatch
from mappo.algorithm.minibatches import Chunking, Minibatch, agents_apart
from mappo.algorithm.packing import Packing, packing_that_pays
from mappo.models.changes import is_built_in
from mappo.models.players import GroupPolicy, communicates
from mappo.system.ranks import ALONE, Ranks

LARGE_TEAM = 100  # agents in one group


@dataclass(frozen=True)
class Rows:
    batch: Any  # an `ActorBatch` or a `CriticBatch`
    chunking: Chunking  # which deals its minibatches
    packing: Packing | None = None

    def blocks(self, minibatch: Minibatch) -> Minibatch:
        return self.packing.blocks(minibatch) if self.packing else minibatch


def actor_rows(
    policy: GroupPolicy,
    batch: ActorBatch,
    chunking: Chunking,
    shares: int,
    *,
    pack: bool,  # whether it may leave out the agents that do not act
    ranks: Ranks,
) -> Rows:
    if learns_by_agent(policy, ranks):
        batch, chunking = _apart(policy, batch), chunking.by_agent(len(policy.group.agents))
        packing = packing_that_pays(chunking, batch.inputs.acting, shares) if pack else None
        return Rows(batch, chunking, packing)
    may_pack = pack and not _needs_whole_teams(policy)
    if may_pack and (packing := packing_that_pays(chunking, batch.inputs.acting, shares)):
        return Rows(_apart(policy, batch), chunking, packing)
    return Rows(batch, chunking)


def learns_by_agent(policy: GroupPolicy, ranks: Ranks = ALONE) -> bool:
    """Whether its minibatches split the team. All ranks agree, as they must take the same steps.

    A large team's rollout has few chunks, and a minibatch of one or two would see little of it.
    One-hot ids rule it out, since a copy of them for every row would grow as the team's square.
    """
    if len(policy.group.agents) < LARGE_TEAM or policy.config.agent_id is True:
        return False
    return not ranks.any([_needs_whole_teams(policy)])[0]


def _needs_whole_teams(policy: GroupPolicy) -> bool:
    """Messages and the user's code need each agent in its slot."""
    return communicates(policy.actor) or not all(map(is_built_in, policy.modules()))


def _apart(policy: GroupPolicy, batch: ActorBatch) -> ActorBatch:
    inputs = policy.with_agent_id(batch.inputs)  # while each agent is still in its slot
    apart = agents_apart(replace(batch, inputs=inputs, old_log_std=None))  # which has no agents
    return replace(apart, old_log_std=batch.old_log_std)
