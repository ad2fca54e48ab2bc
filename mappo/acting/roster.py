"""Which group plays for each agent that is given to `Policy.act`."""

from collections.abc import Mapping
from typing import Any

import torch

from mappo.acting.agents import GroupActor, GroupAgents
from mappo.errors import UsageError, listing
from mappo.groups import difference, stem
from mappo.models.players import GroupPolicy
from mappo.models.resizing import places_in, resizable_rows, resized, resized_group
from mappo.spec import AgentID, GroupSpec
from mappo.structure import RowsSpec

MOST_SETS = 64  # of agents, whose groups and tapes are kept


class Roster:
    def __init__(self, groups: Mapping[str, GroupSpec], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self.group_names = {str(a): name for name, g in groups.items() for a in g.agents}
        self._modules: Mapping[str, GroupPolicy] = {}
        self._actors: dict[str, GroupActor] = {}
        self._rows: dict[str, list[RowsSpec]] = {}  # of the groups that take any number of items
        self._sets: dict[tuple[Any, ...], list[GroupAgents]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no tapes, since they point into the original's weights."""
        return Roster, (self._groups, self._device)

    def by_group(
        self, observations: Mapping[AgentID, Any], modules: Mapping[str, GroupPolicy]
    ) -> list[GroupAgents]:
        if modules != self._modules:
            self._actors = {k: GroupActor(x, self._groups[k]) for k, x in modules.items()}
            self._rows = {k: rows for k, x in modules.items() if (rows := resizable_rows(x))}
            self._modules, self._sets = dict(modules), {}
        key: tuple[Any, ...] = tuple(observations)
        if self._rows:
            key = tuple((agent, self._places(agent, x)) for agent, x in observations.items())
        groups = self._sets.get(key)
        if groups is None:
            members: dict[tuple[str, Any], list[AgentID]] = {}
            for agent, x in observations.items():
                members.setdefault((self.group_of(agent), self._places(agent, x)), []).append(agent)
            groups = [
                GroupAgents(self._actor(k, x[0], observations[x[0]]), tuple(x), self._device)
                for (k, _), x in members.items()
            ]
            if len(self._sets) >= MOST_SETS:
                self._sets = {}
            self._sets[key] = groups
        return groups

    def _places(self, agent: AgentID, observation: Any) -> tuple[Any, ...]:
        return tuple(places_in(x, observation) for x in self._rows.get(self.group_of(agent), ()))

    def _actor(self, name: str, agent: AgentID, observation: Any) -> GroupActor:
        """The group's, for as many items as this observation has."""
        actor = self._actors[name]
        group = resized_group(actor.module, observation, {}) if name in self._rows else actor.group
        if difference(group, actor.group) and (module := resized(actor.module, group)):
            actor = GroupActor(module, group)
        for rows in self._rows.get(name, ()):
            given, taken = (
                places_in(rows, x) for x in (observation, actor.group.observation_space)
            )
            if given and given != taken:
                raise UsageError(
                    f"agent {agent!r}: the observation that holds the items {rows.name!r} has the "
                    f"size or the keys {given!r:.80}, and this policy takes {taken!r:.80}. Give "
                    "the items that it was trained with, or see the key model.layout for when "
                    "their number may change."
                )
        return actor

    def group_of(self, agent: AgentID) -> str:
        """An agent's group: the one it trained in, or else the one whose agents have its stem."""
        if str(agent) in self.group_names:
            return self.group_names[str(agent)]
        alike = [k for k, group in self._groups.items() if stem(agent) in map(stem, group.agents)]
        if len(alike) != 1:
            raise UsageError(
                f"No actor for agent {agent!r}. The policy plays for {listing(self.group_names)}; "
                "leave out the others, such as those that were fixed in training."
            )
        return alike[0]
