"""A trained policy playing for other agents than its own: fewer of them, or more."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mappo.errors import UsageError, listing
from mappo.models.players import ActorState, GroupPolicy, PolicyStep
from mappo.spec import AgentID, Slots
from mappo.trees import tree_map


class SlotMapping:
    """Its own agents keep their slots. Others take free ones, in as many rows as that needs."""

    def __init__(self, policy: GroupPolicy, agents: Sequence[AgentID]) -> None:
        self.policy, self.width = policy, len(policy.group.agents)
        own = {str(agent): slot for slot, agent in enumerate(policy.group.agents)}
        if (strangers := [a for a in agents if str(a) not in own]) and policy.agent_id:
            raise UsageError(
                f"The policy tells its agents apart, and knows {listing(policy.group.agents)} but "
                f"not {listing(strangers)}. For any agents, train with model.agent_id=false."
            )
        taken = {own[str(agent)] for agent in agents if str(agent) in own}
        free = (place for place in range(len(agents) + self.width) if place not in taken)
        places = [own[str(agent)] if str(agent) in own else next(free) for agent in agents]
        self.rows = max(places) // self.width + 1
        self._unchanged = places == list(range(self.width))
        device = policy.codec.starts.device
        self._slots = torch.tensor(places, device=device)

    def initial_state(self, batch: int) -> ActorState:
        """For the agents, `[B, agents, ...]`, as all that goes in and comes out is."""
        return tree_map(self._to_agents, self.policy.initial_state(batch * self.rows))

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        placed = tree_map(self._to_slots, (slots, state))
        choice = self.policy.step(*placed, generator)
        action, state = tree_map(self._to_agents, (choice.action, choice.state))
        return replace(choice, action=action, state=state)

    def _to_slots(self, x: Tensor) -> Tensor:
        if self._unchanged:
            return x
        places = x.new_zeros(len(x), self.rows * self.width, *x.shape[2:])  # empty ones are absent
        return places.index_copy_(1, self._slots, x).view(-1, self.width, *x.shape[2:])

    def _to_agents(self, x: Tensor) -> Tensor:
        if self._unchanged:
            return x
        slots = self._slots.to(x.device)  # an action can be on the CPU: see `move_policy`
        return x.reshape(-1, self.rows * self.width, *x.shape[2:]).index_select(1, slots)
