"""Wrappers that keep running statistics, which a new environment would have to do without.

Evaluation, a resume and the user's own play all build new environments. A policy that was trained
behind such a wrapper would there see other numbers than those that it has learned.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from mappo.adapters.apis.play import RandomEpisodes
from mappo.adapters.apis.report import Game
from mappo.adapters.probe import Reading, probe
from mappo.adapters.reach import games_within
from mappo.adapters.space_error import SpaceError
from mappo.adapters.values import read_leaf
from mappo.adapters.varying import Capacities
from mappo.spaces import leaves
from mappo.system.imports import inherits

SEEDS, STEPS = range(3), 2  # of the short episodes that are compared
REPEATS = 6  # so that a wrapper that draws at random cannot agree with itself by chance
_GYMNASIUMS = ("NormalizeObservation", "NormalizeReward")


class WrapperStates:
    """Made before the environment is played, and asked afterwards."""

    def __init__(self, env: Any) -> None:
        self._wrappers = [x for x in games_within(env) if len(games_within(x)) > 1]
        self._before = [_numbers(wrapper) for wrapper in self._wrappers]

    def running_statistics(self, game: Game, most: Capacities) -> str | None:
        """What to tell the user, if a wrapper keeps any."""
        changed = []  # each wrapper whose numbers have moved, with the attributes that hold them
        for wrapper, before in zip(self._wrappers, self._before, strict=True):
            if any(inherits(wrapper, name) for name in _GYMNASIUMS) and _is_updating(wrapper):
                return _advice([wrapper])
            if names := [k for k, x in _numbers(wrapper).items() if before.get(k) != x]:
                changed.append((wrapper, names))
        if changed and _carry_over(game, most, changed):
            return _advice([wrapper for wrapper, _ in changed])
        return None


def _is_updating(wrapper: Any) -> bool:
    has_statistics = {"obs_rms", "return_rms"} & vars(wrapper).keys()
    return bool(has_statistics) and getattr(wrapper, "update_running_mean", True)


def _carry_over(game: Game, most: Capacities, changed: list[tuple[Any, list[str]]]) -> bool:
    """Whether the same episodes look different the next time, unless the wrappers are put back."""
    try:
        saved = [copy.deepcopy({k: vars(wrapper)[k] for k in names}) for wrapper, names in changed]
    except Exception:  # what cannot be copied is more than statistics
        return False
    first = _played(game, most)
    if _played(game, most) == first:
        return False
    for _ in range(REPEATS):
        for (wrapper, _names), state in zip(changed, saved, strict=True):
            vars(wrapper).update(copy.deepcopy(state))
        if _played(game, most) != first:
            return False
    return True


def _played(game: Game, most: Capacities) -> bytes:
    """The observations and rewards of some short episodes."""
    seen: list[np.ndarray] = []

    def keep(reading: Reading) -> Iterator[SpaceError]:
        try:
            seen.extend(np.array(read_leaf(x, reading.value)) for x in leaves(reading.space))
        except SpaceError as error:
            yield error

    trace = probe(RandomEpisodes(game, most, STEPS).play(SEEDS), keep)
    rewards = [np.array(step.rewards) for step in trace.steps]
    return b"".join(x.tobytes() for x in (*seen, *rewards))


def _numbers(wrapper: Any) -> dict[str, list[Any]]:
    """The numbers in each attribute, if NumPy's or torch's floats are among them anywhere."""
    inner = games_within(wrapper)
    own = {k: x for k, x in vars(wrapper).items() if not any(x is game for game in inner)}
    found = {name: list(_leaves(value)) for name, value in own.items()}
    if all(isinstance(x, int | float) for numbers in found.values() for x in numbers):
        return {}
    return {name: numbers for name, numbers in found.items() if numbers}


def _leaves(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
        yield value.tobytes()
    elif inherits(value, "Tensor"):
        yield value.detach().double().cpu().numpy().tobytes()
    elif isinstance(value, int | float):
        yield value
    elif depth and not isinstance(value, Space | type):
        if isinstance(value, Mapping):
            value = list(value.values())
        parts = (
            value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        )
        for part in parts:
            yield from _leaves(part, depth - 1)


def _advice(wrappers: list[Any]) -> str:
    names = " or ".join(type(wrapper).__name__ for wrapper in wrappers)
    return (
        f"The wrapper {names} changes observations or rewards by numbers that it carries from one "
        "episode into the next, as running statistics do. Evaluation and a resume build new "
        "environments, which lack those. Remove the wrapper: mappo standardises observations and "
        "value targets itself, and saves its statistics. Or keep the numbers fixed, or clear them "
        "in reset()."
    )
