"""The first steps of one Python environment, from which its spec is learned."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from mappo.adapters.apis.configured import ConfiguredGame
from mappo.adapters.apis.converted import is_mpe2_game
from mappo.adapters.apis.observed import keys_in
from mappo.adapters.apis.play import RandomEpisodes
from mappo.adapters.apis.report import Report
from mappo.adapters.apis.rllib import natural_order
from mappo.adapters.checks.missed_masks import keys_given, unread_masks, unread_states
from mappo.adapters.checks.package_layouts import with_package_layouts
from mappo.adapters.checks.state import repeats_observations, working_state_space
from mappo.adapters.checks.traces import has_turns, is_zero_sum, step_seconds
from mappo.adapters.probe import Play, Reading, probe
from mappo.adapters.space_error import SpaceError
from mappo.adapters.values import read_leaf
from mappo.adapters.varying import Capacities
from mappo.config.keys import EnvConfig
from mappo.errors import MappoError, UsageError, listing
from mappo.groups import auto_groups, stem
from mappo.spaces import choices, leaves
from mappo.spec import AgentID, EnvSpec, GroupSpec
from mappo.system.imports import nearest
from mappo.trees import path_name

STEPS = 4
# Where agents are not listed, those that join later can only be found by playing.
UNLISTED_EPISODES, UNLISTED_STEPS = 3, 100
UNLISTED = (
    "The environment does not list its possible_agents, and they differ between episodes. List "
    "them, or set env.capacity to the most agents of one kind that can be there at once."
)
MOST_SLOTS = 100_000


@dataclass(frozen=True)
class GameFacts:
    api: str
    spec: EnvSpec
    turn_based: bool
    zero_sum: bool | None
    step_seconds: float
    state_repeats: bool
    readings: Sequence[str]
    doubts: Sequence[str]
    flaw: str | None = None


def survey(game: ConfiguredGame, config: EnvConfig) -> GameFacts:
    if (config.capacity or 0) > MOST_SLOTS:
        raise UsageError(
            f"env.capacity={config.capacity} is more than the {MOST_SLOTS:,} slots that a kind of "
            "agent can have. Set it to the most agents of one kind that can be there at once."
        )
    found = _Survey(game, config)
    try:
        trace = probe(found.play(), _unreadable, strict=True)
    except MappoError:
        raise
    except Exception as error:
        for line in (*game.readings, *found.unread_masks.values()):
            error.add_note(f"mappo: {line}")  # one of them may be the cause
        raise
    found.check_keys()
    return GameFacts(
        api=game.api,
        spec=found.spec(),
        turn_based=game.takes_turns or has_turns(trace),
        zero_sum=is_zero_sum(trace, game.zero_sum()),
        step_seconds=step_seconds(trace),
        state_repeats=found.state_repeats,
        readings=[*game.readings, *found.unread_states.values()],
        doubts=[] if found.gives_masks else list(found.unread_masks.values()),
    )


def _unreadable(reading: Reading) -> Iterator[SpaceError]:
    for leaf in leaves(reading.space, reading.name):
        try:
            read_leaf(leaf, reading.value)
        except SpaceError as error:
            yield error


class _Survey:
    """What can be asked of a game only while it stands at a report: its agents, masks and state."""

    def __init__(self, game: ConfiguredGame, config: EnvConfig) -> None:
        self._game, self._capacity = game, config.capacity
        self._most = Capacities(config.max_items, config.max_edges)
        self._episodes = RandomEpisodes(game, self._most, UNLISTED_STEPS, on_report=self._look)
        self._looks = 0
        self._roster: list[Any] = []
        self._spaces: dict[AgentID, tuple[Space, Space]] = {}  # by agent, or else by kind
        self._keys: set[str] = set()  # of the observations and infos
        self._state_space: Space | None = None
        self.state_repeats, self.gives_masks = False, config.late_masks
        self.unread_masks: dict[str, str] = {}  # by key
        self.unread_states: dict[str, str] = {}

    def play(self) -> Play:
        yield from self._episodes.play([0])
        if not self._is_listed:
            for seed in range(1, UNLISTED_EPISODES):
                known = len(self._spaces)
                yield from self._episodes.play([seed])
            if self._capacity is None and not 0 < known == len(self._spaces):
                raise UsageError(UNLISTED)
        if self._game.settings.state_key and self._state_space is None:
            # The infos of a reset are often empty.
            self._state_space = working_state_space(self._game, self._most)

    def spec(self) -> EnvSpec:
        spaces, capacity, keys = self._spaces, self._capacity, self._game.settings
        if capacity is not None:
            spaces = {f"{kind}_{i}": pair for kind, pair in spaces.items() for i in range(capacity)}
        elif not self._roster:
            spaces = {agent: spaces[agent] for agent in sorted(spaces, key=natural_order)}
        groups = {
            name: replace(
                group,
                masked=self._is_masked(group),
                anonymous=capacity is not None,
                mask_key=keys.mask_key,
                one_hot_actions=keys.one_hot_actions,
            )
            for name, group in auto_groups(spaces).items()
        }
        return with_package_layouts(EnvSpec(groups, self._state_space), self._game.env)

    def check_keys(self) -> None:
        """A key that finds nothing is refused, so that a slip of the pen cannot pass unnoticed."""
        keys, count = self._game.settings, len(self._spaces)

        def absent(setting: str, name: str, what: str) -> UsageError:
            known = sorted(self._keys - {name})
            hint = nearest(name, known) or f" The keys there are {listing(known, 20) or 'none'}."
            return UsageError(f"env.{setting}: the environment's first steps give no {what}.{hint}")

        for name in keys.drop:
            if name not in self._keys:
                raise absent("drop", name, f"observation with the key {name!r}")
        if keys.state_key and self._state_space is None:
            where = "in their observations or infos, or from a method"
            raise absent("state_key", keys.state_key, f"numbers under {keys.state_key!r} {where}")
        if keys.mask_key not in (None, "action_mask") and not self.gives_masks:
            what = f"mask under {keys.mask_key!r}. If it comes later, set env.late_masks=true"
            raise absent("mask_key", keys.mask_key or "", what)
        if keys.agents not in (None, count) and self._capacity is None:
            raise UsageError(
                f"env.agents={keys.agents}, but the environment says that it has {count}. That key "
                "is for Tuple spaces and stacked rows. To change the number, use its env.kwargs."
            )

    @property
    def _is_listed(self) -> bool:
        return bool(self._roster) and self._capacity is None

    def _look(self, report: Report) -> None:
        game = self._game
        if not self._looks:
            self._start(report)
        self._looks += 1
        for agent in report.alive:
            self._meet(agent)
        movers = report.acting()
        for agent in movers:
            self.gives_masks |= report.mask(agent) is not None and self._has_choices(agent)
        if movers and self._looks <= STEPS:
            self._keys |= keys_given(report)
            self.unread_masks |= unread_masks(game, report)
            self.unread_states |= unread_states(game, report, self._state_space is not None)

    def _start(self, report: Report) -> None:
        game = self._game
        self._state_space, self._roster = working_state_space(game, self._most), game.roster()
        # Only where it is known to last: a user's state may keep what the observations later hide.
        if is_mpe2_game(game.env):
            observations = map(report.observations.get, self._roster)
            self.state_repeats = repeats_observations(game, observations)
        for agent in self._roster:
            self._meet(agent)
        if self._is_listed:
            self._episodes.max_steps = STEPS

    def _meet(self, agent: AgentID) -> None:
        key = _plain_id(agent) if self._capacity is None else stem(agent)
        if key in self._spaces and self._capacity is None:
            return
        pair = self._game.padded_spaces(agent, self._most)
        if key not in self._spaces:
            self._keys |= keys_in(self._game.inner.spaces(agent)[0]).keys()
            _check_entries(agent, pair[0], self._game.settings.drop)
            auto_groups({agent: pair})  # refuses unusable spaces before anything is drawn from them
        if (known := self._spaces.setdefault(key, pair)) != pair:
            raise UsageError(
                f"env.capacity: agent {agent!r} has the spaces {pair}, but an earlier "
                f"{stem(agent)!r} had {known}. Agents whose names differ only in a number share "
                "slots and a network, so their spaces must stay the same in every episode."
            )

    def _has_choices(self, agent: AgentID) -> bool:
        return bool(choices(self._game.spaces(agent)[1]))

    def _is_masked(self, group: GroupSpec) -> bool:
        space = group.observation_space
        declared = isinstance(space, Dict) and "action_mask" in space.spaces
        # The agents that have not moved yet are taken to be like those that have.
        return bool(choices(group.action_space)) and (declared or self.gives_masks)


def _check_entries(agent: AgentID, space: Space, dropped: Iterable[str]) -> None:
    """An entry of a Dict that no model can read need not stop the run."""
    refused: dict[str, UsageError] = {}
    for name, entry in reversed(keys_in(space).items()):  # the innermost first
        try:
            if not any(other.startswith(f"{name}.") for other in refused):
                leaves(entry, path_name(f"agent {agent!r}, observation", tuple(name.split("."))))
        except UsageError as error:
            refused[name] = error
    if names := sorted(refused):
        drop = ",".join([*dropped, *names])
        raise UsageError(f"{refused[names[0]]} Or leave it out with env.drop=[{drop}].")


def _plain_id(agent: Any) -> Any:
    """An equal id without NumPy's types, which a run's files cannot hold."""
    if type(agent) is tuple:
        return tuple(map(_plain_id, agent))
    return agent.item() if isinstance(agent, np.generic) else agent
