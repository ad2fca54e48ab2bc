"""The rows that one network trains on in one update: whole teams, or single agents."""

from dataclasses import dataclass, replace
from typing import Any

from mappo.algorithm.batch import ActorBatch
from mappo.algorithm.minibatches import Chunking, Minibatch, agents_apart
from mappo.algorithm.packing import Packing, packing_that_pays
from mappo.models.changes import is_built_in
from mappo.models.players import GroupPolicy, communicates

LARGE_TEAM = 100  # agents in one group


@dataclass(frozen=True)
class Rows:
    batch: Any  # an `ActorBatch` or a `CriticBatch`
    chunking: Chunking  # which deals its minibatches
    packing: Packing | None = None

    def blocks(self, minibatch: Minibatch) -> Minibatch:
        return self.packing.blocks(minibatch) if self.packing else minibatch


def actor_rows(
    policy: GroupPolicy, batch: ActorBatch, chunking: Chunking, shares: int, pack: bool
) -> Rows:
    """`pack` allows leaving out the agents that do not act."""
    if learns_by_agent(policy):
        batch, chunking = _apart(batch), chunking.by_agent(len(policy.group.agents))
        packing = packing_that_pays(chunking, batch.inputs.acting, shares) if pack else None
        return Rows(batch, chunking, packing)
    alone = all(map(is_built_in, policy.modules())) and not communicates(policy.actor)
    if pack and alone and (packing := packing_that_pays(chunking, batch.inputs.acting, shares)):
        return Rows(
            _apart(replace(batch, inputs=policy.with_agent_id(batch.inputs))), chunking, packing
        )
    return Rows(batch, chunking)


def learns_by_agent(policy: GroupPolicy) -> bool:
    """Whether its minibatches split the team.

    A large team's rollout has few chunks, and a minibatch of one or two would see little of it.
    Messages, an agent's id and the user's code all need each agent in its slot.
    """
    needs_slots = policy.own_code or policy.agent_id or communicates(policy.actor)
    return len(policy.group.agents) >= LARGE_TEAM and not needs_slots


def _apart(batch: ActorBatch) -> ActorBatch:
    apart = agents_apart(replace(batch, old_log_std=None))  # which has no agents
    return replace(apart, old_log_std=batch.old_log_std)
