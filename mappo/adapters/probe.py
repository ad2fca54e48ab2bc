"""A few random steps of one Python environment, to learn what it does not declare."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from mappo.adapters.apis.configured import ConfiguredGame
from mappo.adapters.apis.converted import stock_package
from mappo.adapters.apis.observed import keys_in
from mappo.adapters.apis.report import Report, as_reward
from mappo.adapters.apis.rllib import natural_order
from mappo.adapters.masks import MaskReader, random_action
from mappo.adapters.missed_masks import keys_given, unread_masks, unread_states
from mappo.adapters.state import repeats_observations, working_state_space
from mappo.adapters.values import SpaceError, read_leaf
from mappo.adapters.varying import Capacities
from mappo.adapters.vector.runner import moment
from mappo.errors import UsageError, listing
from mappo.groups import auto_groups, stem
from mappo.spaces import choices, leaves
from mappo.spec import AgentID, EnvSpec, GroupSpec, cancel_out
from mappo.system.imports import nearest
from mappo.trees import path_name

STEPS = 4
# Where agents are not listed, those that join later can only be found by playing.
UNLISTED_EPISODES, UNLISTED_STEPS = 3, 100
UNLISTED = (
    "The environment does not list its possible_agents, and they differ between episodes. List "
    "them, or set env.capacity to the most agents of one kind that can be there at once."
)


@dataclass(frozen=True)
class ProbeResult:
    spec: EnvSpec
    turn_based: bool
    zero_sum: bool
    step_seconds: float
    state_repeats: bool
    readings: Sequence[str]
    doubts: Sequence[str]


def probe(
    game: ConfiguredGame, capacity: int | None, late_masks: bool, most: Capacities
) -> ProbeResult:
    report = game.reset(0)
    state_space = working_state_space(game, most)
    roster = game.roster()
    # Only where it is known to last: a user's state may keep what the observations later hide.
    repeats = stock_package(game.env) == "mpe2"
    repeats = repeats and repeats_observations(game, map(report.observations.get, roster))
    trial = _Trial(game, by_kind=capacity is not None, most=most)
    trial.gives_masks, trial.has_state = late_masks, state_space is not None
    for agent in roster:
        trial.meet(agent)
    auto_groups(trial.spaces)  # refuses unusable spaces before anything is drawn from them
    if roster and capacity is None:
        trial.play(report, STEPS)
    else:
        trial.play(report, UNLISTED_STEPS)
        for seed in range(1, UNLISTED_EPISODES):
            known = len(trial.spaces)
            trial.play(game.reset(seed), UNLISTED_STEPS)
        if capacity is None and not 0 < known == len(trial.spaces):
            raise UsageError(UNLISTED)
    if game.settings.state_key and state_space is None:
        state_space = working_state_space(game, most)  # the infos of a reset are often empty
    _check_keys(game, trial, has_state=state_space is not None)

    spaces = trial.spaces
    if capacity is not None:
        spaces = {f"{kind}_{i}": pair for kind, pair in spaces.items() for i in range(capacity)}
    elif not roster:
        spaces = {agent: spaces[agent] for agent in sorted(spaces, key=natural_order)}
    ways = {name: getattr(game.settings, name) for name in ("mask_key", "one_hot_actions")}
    groups = {
        name: replace(group, masked=trial.is_masked(group), anonymous=capacity is not None, **ways)
        for name, group in auto_groups(spaces).items()
    }
    seconds = median(trial.seconds or [0.0])
    return ProbeResult(
        spec=EnvSpec(groups, state_space),
        turn_based=trial.saw_waiting or game.takes_turns,
        zero_sum=cancel_out(trial.rewards),
        step_seconds=seconds,
        state_repeats=repeats,
        readings=[*game.readings, *trial.unread_states.values()],
        doubts=[] if trial.gives_masks else list(trial.unread_masks.values()),
    )


def _check_keys(game: ConfiguredGame, trial: "_Trial", has_state: bool) -> None:
    """A key that finds nothing is refused, so that a slip of the pen cannot pass unnoticed."""
    keys, count = game.settings, len(trial.spaces)

    def absent(setting: str, name: str, what: str) -> UsageError:
        known = sorted(trial.keys - {name})
        hint = nearest(name, known) or f" The keys there are {listing(known, 20) or 'none'}."
        return UsageError(f"env.{setting}: the environment's first steps give no {what}.{hint}")

    for name in keys.drop:
        if name not in trial.keys:
            raise absent("drop", name, f"observation with the key {name!r}")
    if keys.state_key and not has_state:
        where = "in their observations or infos, or from a method"
        raise absent("state_key", keys.state_key, f"numbers under {keys.state_key!r} {where}")
    if keys.mask_key not in (None, "action_mask") and not trial.gives_masks:
        what = f"mask under {keys.mask_key!r}. If it comes later, set env.late_masks=true"
        raise absent("mask_key", keys.mask_key or "", what)
    if keys.agents not in (None, count) and not trial.by_kind:
        raise UsageError(
            f"env.agents={keys.agents}, but the environment says that it has {count}. That key is "
            "for Tuple spaces and stacked rows. To change the number, use its env.kwargs."
        )


class _Trial:
    def __init__(self, game: ConfiguredGame, by_kind: bool, most: Capacities) -> None:
        self._game, self._most = game, most
        self.by_kind = by_kind
        self._rng = np.random.default_rng(0)
        self.gives_masks = self.has_state = False
        self.keys: set[str] = set()  # of the observations and infos
        self.unread_masks: dict[str, str] = {}  # by key
        self.unread_states: dict[str, str] = {}
        self.spaces: dict[AgentID, tuple[Space, Space]] = {}  # by agent, or else by kind
        self.saw_waiting = False
        self.seconds: list[float] = []
        self.rewards: list[list[float]] = []  # by step and agent

    def meet(self, agent: AgentID) -> tuple[Space, Space]:
        pair = self._game.padded_spaces(agent, self._most)
        if self._key(agent) not in self.spaces:
            self.keys |= keys_in(self._game.inner.spaces(agent)[0]).keys()
            _check_entries(agent, pair[0], self._game.settings.drop)
        known = self.spaces.setdefault(self._key(agent), pair)
        if self.by_kind and known != pair:
            raise UsageError(
                f"env.capacity: agent {agent!r} has the spaces {pair}, but an earlier "
                f"{stem(agent)!r} had {known}. Agents whose names differ only in a number share "
                "slots and a network, so their spaces must stay the same in every episode."
            )
        return pair

    def play(self, report: Report, steps: int) -> None:
        for step in range(steps):
            for agent in report.alive:
                if self._key(agent) not in self.spaces:
                    auto_groups({agent: self.meet(agent)})
            if not (movers := report.acting()):
                return
            if len(self.seconds) < STEPS:
                self._look_around(report)
            self.saw_waiting |= len(movers) < len(report.alive)
            actions = {}
            for agent in movers:
                try:
                    actions[agent] = self._act(agent, report)
                except SpaceError as error:
                    if error.kind is not UsageError:
                        return  # an accident of this episode, for the run to report if it recurs
                    raise error.error(f"agent {agent!r}", f"{moment(step, 0)} returned") from None
            report = self._step(actions, step + 1)

    def _step(self, actions: dict[AgentID, Any], step: int) -> Report:
        start = time.perf_counter()
        try:
            report = self._game.step(actions)
        except Exception as error:
            for line in (*self._game.readings, *self.unread_masks.values()):
                error.add_note(f"mappo: {line}")  # one of them may be the cause
            raise
        self.seconds.append(time.perf_counter() - start)
        self.rewards.append([])
        for agent, reward in report.rewards.items():
            try:
                self.rewards[-1].append(as_reward(reward))
            except SpaceError as error:
                raise error.error(f"agent {agent!r}", f"{moment(step, 0)} returned") from None
        return report

    def _look_around(self, report: Report) -> None:
        self.keys |= keys_given(report)
        self.unread_masks |= unread_masks(self._game, report)
        self.unread_states |= unread_states(self._game, report, self.has_state)

    def is_masked(self, group: GroupSpec) -> bool:
        space = group.observation_space
        declared = isinstance(space, Dict) and "action_mask" in space.spaces
        # The agents that have not moved yet are taken to be like those that have.
        return bool(choices(group.action_space)) and (declared or self.gives_masks)

    def _act(self, agent: AgentID, report: Report) -> Any:
        observation_space, action_space = self.meet(agent)
        observation = report.observations.get(agent)
        for leaf in leaves(observation_space, "observation") if observation is not None else ():
            read_leaf(leaf, observation)
        reader = MaskReader(action_space)
        given = report.mask(agent)
        if given is None or not reader.width:
            return random_action(action_space, None, self._rng)
        self.gives_masks = True
        mask = reader.read(given)
        reader.check_legal(mask)
        return random_action(action_space, mask, self._rng)

    def _key(self, agent: AgentID) -> AgentID:
        return stem(agent) if self.by_kind else _plain_id(agent)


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
