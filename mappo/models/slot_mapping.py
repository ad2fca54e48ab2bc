"""A trained policy playing for other agents than its own: fewer of them, or more."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from zlib import crc32

import torch
from torch import Tensor

from mappo.errors import UsageError
from mappo.models.action_distribution import ActionDistribution
from mappo.models.players import ActorState, GroupPolicy, PolicyStep, communicates
from mappo.spec import AgentID, Slots
from mappo.trees import tree_map


class SlotMapping:
    """Its own agents keep their slots. Others take free ones, in as many rows as that needs.

    With ids, a newcomer borrows that of a trained agent, by counting on through the group.
    Agents that exchange messages all go into one row, however long that makes it.
    """

    def __init__(self, policy: GroupPolicy, agents: Sequence[AgentID]) -> None:
        self.policy, self.width = policy, len(policy.group.agents)
        own = {str(agent): slot for slot, agent in enumerate(policy.group.agents)}
        if policy.agent_id and not communicates(policy.actor):
            places = _places_by_id(agents, own)
        else:
            taken = {own[str(agent)] for agent in agents if str(agent) in own}
            free = (place for place in range(len(agents) + self.width) if place not in taken)
            places = [own[str(agent)] if str(agent) in own else next(free) for agent in agents]
        if max(places) >= self.width and communicates(policy.actor):
            self.width = max(places) + 1
        self.rows = max(places) // self.width + 1
        self._unchanged = places == list(range(self.width))
        self._is_own_group = self._unchanged and self.width == len(own)
        device = policy.codec.starts.device
        self._slots = torch.tensor(places, device=device)

    def initial_state(self, batch: int) -> ActorState:
        """For the agents, `[B, agents, ...]`, as all that goes in and comes out is."""
        if self._is_own_group:
            return self.policy.initial_state(batch)
        slots = self._slots % len(self.policy.group.agents)
        return tree_map(lambda x: x.index_select(1, slots), self.policy.initial_state(batch))

    def step(
        self,
        slots: Slots,
        state: ActorState,
        generator: torch.Generator | None,
        all_observed: bool = False,
    ) -> PolicyStep:
        if self._is_own_group:
            return self.policy.play(slots, state, generator, all_observed)
        with self._naming_the_team():
            choice = self.policy.play(*tree_map(self._to_slots, (slots, state)), generator)
        action, state = tree_map(self._to_agents, (choice.action, choice.state))
        return replace(choice, action=action, state=state)

    def distribution(self, slots: Slots, state: ActorState) -> ActionDistribution:
        """Each part's, given the likeliest values of those that are chosen before it."""
        placed = tree_map(self._to_slots, (slots, tree_map(torch.clone, state)))
        with self._naming_the_team():
            return tree_map(self._to_agents, self.policy.step_with_distribution(*placed, None)[1])

    @contextmanager
    def _naming_the_team(self) -> Iterator[None]:
        trained = len(self.policy.group.agents)
        try:
            yield
        except Exception as error:  # whatever a model raises when it counts on its group's size
            if self.width == trained:
                raise
            raise UsageError(
                f"The agents exchange messages, so the policy's actor is given all {self.width} "
                f"together. It was trained with {trained}, and fails with more ({error!r:.160}). "
                f"Play with at most {trained}, or let the actor take their number from its inputs."
            ) from error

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


def _places_by_id(agents: Sequence[AgentID], own: dict[str, int]) -> list[int]:
    """A newcomer's slot depends on its name alone, so its id is the same whoever else is given."""
    start, rows, places = _number(next(iter(own))), Counter[int](), []
    for name in map(str, agents):
        slot = own[name] if name in own else (_number(name) - start) % len(own)
        places.append(rows[slot] * len(own) + slot)
        rows[slot] += 1
    return places


def _number(name: str) -> int:
    numbers = re.findall(r"\d+", name)
    return int(numbers[-1]) if numbers else crc32(name.encode())
