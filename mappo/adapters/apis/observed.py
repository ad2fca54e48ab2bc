"""What the actors observe: the declared space or an inferred one, less what is left out."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from mappo.adapters.apis.rows import fits
from mappo.adapters.values import as_numbers
from mappo.adapters.varying import as_dict_space
from mappo.errors import UsageError
from mappo.spaces import children
from mappo.trees import Path


def keys_in(space: Any, path: Path = ()) -> dict[str, Any]:
    """Each entry of a Dict anywhere in the space, by its dotted name."""
    found = {}
    for key, child in children(space) if isinstance(space, Dict | Tuple) else ():
        if isinstance(space, Dict):
            found[".".join(map(str, (*path, key)))] = child
        found |= keys_in(child, (*path, key))
    return found


def without(space: Any, names: Collection[str], path: Path = ()) -> Any:
    """The space less these entries. Values are read by their space, so they need no change."""
    if not names or not isinstance(space, Dict | Tuple):
        return space
    parts = [(key, without(child, names, (*path, key))) for key, child in children(space)]
    if isinstance(space, Tuple):
        return Tuple([child for _, child in parts])
    return Dict([(key, x) for key, x in parts if ".".join(map(str, (*path, key))) not in names])


def around(space: Any, sample: Any, others: Collection[str]) -> Any:
    """The space under its key, if it comes in a dict beside a mask or the like."""
    if not isinstance(sample, Mapping) or as_dict_space(space) is not None:
        return space
    keys = [key for key in sample if key not in others]
    keys = keys if len(keys) == 1 else [key for key in keys if fits(space, sample[key])]
    return Dict({keys[0]: space}) if len(keys) == 1 else space


def inferred(agent: Any, sample: Any, left_out: Collection[str]) -> Space:
    space = inferred_space(_less(sample, left_out))
    if space is None:
        raise UsageError(
            f"agent {agent!r} has no observation space, and none can be inferred from "
            f"{sample!r:.60}. Declare one, or leave out what is not numbers with env.drop=[KEY]."
        )
    return space


def _less(value: Any, names: Collection[str], prefix: str = "") -> Any:
    if not isinstance(value, Mapping):
        return value
    kept = (key for key in value if f"{prefix}{key}" not in names)
    return {key: _less(value[key], names, f"{prefix}{key}.") for key in kept}


def inferred_space(state: Any) -> Space | None:
    """A space of the same shapes with no bounds, or None if it holds more than numbers."""
    array = as_numbers(state)
    if array is not None:
        if array.dtype == np.uint8:
            return Box(0, 255, array.shape, np.uint8)
        return Box(-np.inf, np.inf, array.shape, np.float32) if array.size else None
    if not isinstance(state, Mapping | tuple | list) or not state:
        return None
    values = state.values() if isinstance(state, Mapping) else state
    parts = [space for space in map(inferred_space, values) if space is not None]
    if len(parts) < len(state):
        return None
    return (
        Dict(dict(zip(state, parts, strict=True))) if isinstance(state, Mapping) else Tuple(parts)
    )
