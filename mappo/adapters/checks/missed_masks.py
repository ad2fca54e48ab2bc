"""What looks like an action mask or a state in an environment, but is not read as one."""

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from mappo.adapters.apis.configured import ConfiguredGame
from mappo.adapters.apis.declared import attribute
from mappo.adapters.apis.lookup import Lookup
from mappo.adapters.apis.observed import keys_in
from mappo.adapters.apis.report import Report
from mappo.adapters.mask_names import MASK_KEY, UNREAD, mask_members, sounds_like_a_mask
from mappo.adapters.masks import MaskReader
from mappo.adapters.values import SpaceError, as_numbers

FEW = 4  # agents that are looked at, from each end of those who move
_SURE_MASK = re.compile(r"actions?_?mask", re.IGNORECASE)
_STATE_KEY = re.compile(r"((global|world|env|central)_?)?state|(shared?|global)_obs\w*")


def unread_masks(game: ConfiguredGame, report: Report) -> dict[str, str]:
    """A warning for each name under which one of the next movers seems to have a mask."""
    movers, found = report.acting(), dict[str, str]()
    if game.settings.mask_key:
        return found
    members = {name: f"env.{name}" for name in mask_members(game.env)}
    for agent in dict.fromkeys([*movers[:FEW], *movers[-FEW:]]):
        if report.mask(agent) is not None:
            continue
        keys = {key: at for key, at, _ in _entries(report, agent) if sounds_like_a_mask(key)}
        for name, place in (keys | members).items():
            if name not in found and (doubt := _doubt(game, report, agent, name)):
                found[name] = f"{place} {doubt}"
    return found


def _doubt(game: ConfiguredGame, report: Report, agent: Any, name: str) -> str | None:
    observation_space, action_space = game.spaces(agent)
    reader, value = MaskReader(action_space), None
    with suppress(Exception):  # it may need other arguments, or be a stub
        value = Lookup(game, name).masks(report, [agent])[agent] if reader.width else None
    if value is None:
        return None
    cure = "To obey it, give a 0 or 1 for each action as infos[agent]['action_mask']."
    if _adds_to_logits(reader, value):
        return f"looks like a mask for the logits, {UNREAD} {cure}"
    if _is_mask(reader, value) or _SURE_MASK.search(name):
        return f"looks like an action mask, {UNREAD} Set env.mask_key={name} to obey it."
    is_attribute = value is attribute(game.env, name)
    value = list(value) if isinstance(value, Set) else value
    if isinstance(keys_in(observation_space).get(name), Box | MultiBinary | MultiDiscrete):
        return None  # the legal actions vary in number, so an entry of one size cannot list them
    # An attribute that lists every action is taken for a constant.
    if _lists_actions(reader, value) and not (is_attribute and len(value) == reader.width):
        return f"seems to list the legal actions, {UNREAD} {cure}"
    return None


def unread_states(game: ConfiguredGame, report: Report, has_state: bool) -> dict[str, str]:
    """A line for the banner for each name under which there seems to be a state."""
    found: dict[str, str] = {}
    if game.settings.state_key or not (movers := report.acting()):
        return found
    observed = keys_in(game.spaces(movers[0])[0])
    for key, place, value in _entries(report, movers[0]):
        if not _STATE_KEY.fullmatch(key) or key in game.settings.drop:
            continue
        if key in observed:
            if any(not other.startswith(key) for other in observed):  # it is not all they see
                found[key] = f"The actors see {place}. env.state_key={key} keeps it for the critic."
        elif not has_state and _is_array(value):
            found[key] = f"{place} is not read. env.state_key={key} gives it to the critic."
    if not has_state and _is_array(_asked(game, "get_state")):
        found["get_state"] = (
            "get_state() is not read. env.state_key=get_state gives it to the critic."
        )
    return found


def keys_given(report: Report) -> set[str]:
    return {key for key, _, _ in _entries(report, *report.alive)}


def _entries(report: Report, *agents: Any) -> Iterator[tuple[str, str, Any]]:
    """The dotted key, the place in words and the value of all that the agents are told by name."""
    common = {key: x for key, x in report.common.items() if key not in report.observations}
    yield from _walk(common, "", "infos")
    for agent in agents:
        yield from _walk(report.infos.get(agent), "", "infos[agent]")
        yield from _walk(report.observations.get(agent), "", "observation")


def _walk(value: Any, prefix: str, place: str, depth: int = 3) -> Iterator[tuple[str, str, Any]]:
    for key, part in value.items() if isinstance(value, Mapping) and depth else ():
        if isinstance(key, str) and not key.startswith("__"):
            yield prefix + key, f"{place}[{key!r}]", part
            if not MASK_KEY.search(key):
                yield from _walk(part, f"{prefix}{key}.", f"{place}[{key!r}]", depth - 1)


def _asked(game: ConfiguredGame, method: str) -> Any:
    with suppress(Exception):  # there may be no such method
        return attribute(game.env, method)()


def _is_mask(reader: MaskReader, value: Any) -> bool:
    numbers = as_numbers(value)
    if value is None or (numbers is not None and not np.isin(numbers, (0, 1)).all()):
        return False
    try:
        return reader.allows_an_action(reader.read(value))
    except SpaceError:
        return False


def _adds_to_logits(reader: MaskReader, value: Any) -> bool:
    numbers = as_numbers(value)
    if numbers is None or numbers.size != reader.width:
        return False
    barred = numbers.astype(float) <= -1e4
    return bool(barred.any() and not numbers[~barred].any())


def _lists_actions(reader: MaskReader, value: Any) -> bool:
    numbers = as_numbers(value)
    if numbers is None or numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        return False
    is_set = 0 < len(numbers) == len(set(numbers.tolist()))
    if len(reader.sizes) != 1 or not is_set or numbers.min() < 0:
        return False
    return min(2, reader.width - 1) <= numbers.max() < reader.width  # 0 and 1 alone are flags


def _is_array(value: Any) -> bool:
    numbers = as_numbers(value)
    return numbers is not None and numbers.size > 1
