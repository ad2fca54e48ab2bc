"""Random play that finds where an environment breaks its declared spaces.

Training converts what it can and checks no bounds. This looks at the values as they were returned.
"""

import re
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from mappo.adapters.apis.configured import Settings
from mappo.adapters.apis.detect import detect
from mappo.adapters.apis.report import Game, Report, as_reward
from mappo.adapters.batched.protocol_checks import ProtocolChecker
from mappo.adapters.ids import resolve
from mappo.adapters.masks import MaskReader, random_action
from mappo.adapters.source import EnvSource, with_registered_limit
from mappo.adapters.values import SpaceError, not_finite, read_leaf, refused
from mappo.adapters.varying import Capacities, entries
from mappo.adapters.vector.shard import close_env
from mappo.config.keys import EnvConfig
from mappo.diagnostics.time_limits import Endings
from mappo.groups import stem
from mappo.inference.players import RandomPlayer
from mappo.models.moments import FAR
from mappo.models.players import ActorState
from mappo.padding import Varying
from mappo.spaces import Leaf, children, leaves
from mappo.spec import Slots
from mappo.training.first_rollout_checks import EarlySigns
from mappo.trees import Path, Tree, path_name, tree_get

STEPS, SECONDS = 200, 10.0  # whichever is up first
ENDING_SECONDS = 3.0  # for this long, up to ten times the steps are played to see episodes end
TASK_ENVS = 4
HARMLESS = {
    "keys": "No model sees what the space does not declare.",
    "dtype": "It is converted.",
    "shape": "It is reshaped.",
    "bounds": "It is used as it is.",
    "huge": "Standardising clips it, but a model that reads raw observations gets it as it is.",
}

Steps = Generator[int, None, None]  # for each step, the episodes that it ended


@dataclass
class Finding:
    """One kind of fault in one place, as it was first seen."""

    where: str
    problem: str
    step: int
    fatal: bool  # training would stop on it, or misread it
    count: int = 0


@dataclass
class RandomPlay:
    signs: EarlySigns
    endings: Endings | None  # of a Python environment whose time limits are bootstrapped
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    steps: int = 0
    episodes: int = 0  # that ended
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)

    @property
    def doubts(self) -> list[str]:
        """What is allowed, but looks wrong."""
        endings = self.endings.doubts() if self.endings else []
        return [*self.warnings.values(), *self.signs.doubts(), *endings]

    def note(self, owner: str, name: str, kind: str, problem: str) -> None:
        """Agents that share a fault are counted under the first of them."""
        where, problem = f"{owner}, {name}".lstrip(", "), f"{problem} {HARMLESS.get(kind, '')}"
        finding = Finding(where, problem.strip(), self.steps, fatal=kind not in HARMLESS)
        self.findings.setdefault((name, kind), finding).count += 1

    def refuse(self, owner: str, error: SpaceError) -> None:
        problem = f"{error.expected}, but got {error.got}. {error.cure}"
        self.note(owner, error.name, error.expected, problem)


def play_randomly(config: EnvConfig, source: EnvSource, device: torch.device) -> RandomPlay:
    endings = None if source.batched or config.time_limit == "terminal" else Endings()
    found, start = RandomPlay(EarlySigns(source.spec.groups, source, config), endings), monotonic()
    found.warnings |= {doubt: doubt for doubt in source.doubts}
    steps = _play_task(source, device, found) if source.batched else _play(config, source, found)
    with closing(steps):
        for ended in steps:
            found.episodes += ended
            seconds = monotonic() - start
            curious = endings and endings.undecided and seconds < ENDING_SECONDS
            if seconds > SECONDS or found.steps >= (10 * STEPS if curious else STEPS):
                break
    return found


def _play(config: EnvConfig, source: EnvSource, found: RandomPlay) -> Steps:
    """Check each step of one Python environment."""
    factory, rng = resolve(config.id, None, dict(config.kwargs)), np.random.default_rng(0)
    config, env = with_registered_limit(config, factory), factory.build()
    try:
        game, state = detect(env, Settings.of(config))(env), source.spec.state_space
        report, age, most = game.reset(0), 0, Capacities(config.max_items, config.max_edges)
        groups = {a: name for name, group in source.spec.groups.items() for a in group.agents}
        while True:
            actions = _check_report(game, report, most, found, rng)
            if state is not None and actions:
                _check_state(game, state, found)
            ended = not actions or age == config.max_steps
            if age:
                found.signs.add(1, ended, ())
            if found.endings and age:
                found.endings.add(report, age, cut=age == config.max_steps)
            found.warnings |= game.warnings
            yield ended
            if ended:
                report, age = game.reset(found.episodes), 0
            else:
                found.signs.add(0, 0, (groups.get(agent, stem(agent)) for agent in actions))
                report, age = game.step(actions), age + 1
                found.steps += 1
    finally:
        close_env(env)


def _check_report(
    game: Game, report: Report, most: Capacities, found: RandomPlay, rng: Any
) -> dict[Any, Any]:
    """Returns a legal action for each agent that moves next."""
    for agent in (*report.alive, *report.truncated):
        if (observation := report.observations.get(agent)) is not None:
            _check_value(game.padded_spaces(agent, most)[0], observation, f"agent {agent!r}", found)
    for agent, reward in report.rewards.items():
        try:
            if not np.isfinite(number := as_reward(reward)):
                raise not_finite("reward", number)
        except SpaceError as error:
            found.refuse(f"agent {agent!r}", error)
    actions = {}
    for agent in report.acting():
        reader, mask = MaskReader(game.spaces(agent)[1]), None
        if report.observations.get(agent) is None:
            found.note(f"agent {agent!r}", "observation", "absent", "it acts next, but has none.")
        try:
            given = report.mask(agent)
            if given is not None and reader.width:
                reader.check_legal(mask := reader.read(given))
        except SpaceError as error:
            found.refuse(f"agent {agent!r}", error)
        actions[agent] = random_action(reader.space, mask, rng)
    return actions


def _check_state(game: Game, space: Space, found: RandomPlay) -> None:
    try:
        state = game.state()
    except Exception:  # training warns of this itself, and goes on with the last state
        return
    _check_value(space, state, "", found, "state()")


def _check_value(
    space: Space, value: Any, owner: str, found: RandomPlay, root: str = "observation"
) -> None:
    _check_keys(space, value, owner, found, root)
    for leaf in leaves(space, root):
        try:
            read_leaf(leaf, value)
        except SpaceError as error:
            found.refuse(owner, error)
            continue
        if leaf.within is None:
            _check_leaf(leaf, tree_get(value, leaf.path), owner, found)
            continue
        for _, name, given in entries(leaf, tree_get(value, leaf.within.path)):
            any_item = re.sub(r"\[\d+\]", "[i]", name.removeprefix(leaf.within.name))
            entry = replace(leaf.within.entry, name=leaf.within.name + any_item)
            _check_leaf(entry, given, owner, found)


def _check_leaf(leaf: Leaf, given: Any, owner: str, found: RandomPlay) -> None:
    array, dtype = np.asarray(read_leaf(replace(leaf, path=()), given)), leaf.space.dtype
    if np.shape(given) != leaf.shape:
        problem = f"the space declares shape {leaf.shape}, but got {np.shape(given)}."
        found.note(owner, leaf.name, "shape", problem)
    # Python's own numbers have no dtype to get wrong, and any integer will do as a choice.
    exact = isinstance(leaf.space, Box) or array.dtype.kind == "f"
    if hasattr(given, "dtype") and exact and array.dtype != dtype:
        problem = f"the space declares {dtype}, but got {array.dtype}."
        found.note(owner, leaf.name, "dtype", problem)
    _check_numbers(leaf, array, owner, found)


def _check_keys(
    space: Space, value: Any, owner: str, found: RandomPlay, root: str, path: Path = ()
) -> None:
    if isinstance(space, Varying):
        return
    if isinstance(space, Dict) and isinstance(value, Mapping):
        given = list(value)
    elif isinstance(space, Tuple) and isinstance(value, tuple | list):
        given = list(range(len(value)))
    else:
        return
    declared = dict(children(space))
    for key in given:
        if key in declared:
            _check_keys(declared[key], value[key], owner, found, root, (*path, key))
        else:
            found.note(owner, path_name(root, (*path, key)), "keys", "the space has no such part.")


def _check_numbers(leaf: Leaf, array: np.ndarray, owner: str, found: RandomPlay) -> None:
    """`array` may have more axes in front."""
    space = leaf.space
    if refused(leaf, array).any():
        return found.refuse(owner, not_finite(leaf.name, array))
    if (largest := float(np.abs(array).max(initial=0))) >= FAR:
        found.note(owner, leaf.name, "huge", f"it has a reading of size {largest:g}.")
    if isinstance(space, Box):
        low, high, kind = space.low, space.high, "bounds"
        array = array.astype(space.dtype) if space.dtype.kind == "f" else array
    else:
        low = np.reshape(leaf.starts, leaf.shape)
        high = low + np.reshape(leaf.choices, leaf.shape) - 1
        kind = "choices" if leaf.one_hot else "bounds"
    if (outside := (array < low) | (array > high)).any():
        value, low, high = (np.broadcast_to(x, array.shape)[outside][0] for x in (array, low, high))
        problem = f"the space declares {low:g} to {high:g}, but got {value:g}."
        found.note(owner, leaf.name, kind, problem)


def _play_task(source: EnvSource, device: torch.device, found: RandomPlay) -> Steps:
    """Check each step of a batched environment."""
    spec, generator = source.spec, torch.Generator(device).manual_seed(0)
    players = {name: RandomPlayer(group, False).to(device) for name, group in spec.groups.items()}
    with closing(source.open(TASK_ENVS, 0, state=True)) as env:
        view = env.reset(0)
        while True:
            for name, slots in view.groups.items():
                owner, group = f"group {name!r}", spec.groups[name]
                _check_rows(
                    group.observation_space, slots.observation, slots.observed, owner, found
                )
                _check_masks(group.action_space, slots, owner, found)
            if spec.state_space is not None:
                everywhere = torch.ones_like(view.first)
                _check_rows(spec.state_space, view.state, everywhere, "", found, "state")
            live = {name: slots.live.clone() for name, slots in view.groups.items()}
            by_group = {
                k: p.step(view.groups[k], ActorState(), generator) for k, p in players.items()
            }
            acted = [name for name, slots in view.groups.items() if slots.acting.any()]
            step = env.step({name: played.action for name, played in by_group.items()})
            found.steps += 1
            ProtocolChecker(spec, TASK_ENVS, device, f"step {found.steps}").step(step)
            for name, outcome in step.outcomes.items():
                if not np.isfinite(reward := outcome.reward[live[name]].cpu().numpy()).all():
                    found.refuse(f"group {name!r}", not_finite("reward", reward))
            view = step.view
            found.signs.add(TASK_ENVS, int(view.first.sum()), acted)
            yield int(view.first.sum())


def _check_rows(
    space: Space, tree: Tree, rows: Any, owner: str, found: RandomPlay, root: str = "observation"
) -> None:
    _check_keys(space, tree, owner, found, root)
    for leaf in leaves(space, root):
        _check_numbers(leaf, tree_get(tree, leaf.path)[rows].detach().cpu().numpy(), owner, found)


def _check_masks(space: Space, slots: Slots, owner: str, found: RandomPlay) -> None:
    reader = MaskReader(space)
    try:
        for mask in () if slots.action_mask is None else slots.action_mask[slots.acting].cpu():
            reader.check_legal(mask.numpy())
    except SpaceError as error:
        found.refuse(owner, error)
