"""One space or value that has a part for each agent, taken apart and put together."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from mappo.adapters.old_gym import as_gymnasium
from mappo.adapters.values import as_numbers


def row_count(space: Any) -> int | None:
    """How many agents the space could hold: its parts, or the length of its first axis."""
    if isinstance(space, Tuple | tuple | list):
        return len(space)
    if isinstance(space, Dict):
        counts = {row_count(child) for child in space.spaces.values()}
        return counts.pop() if len(counts) == 1 else None
    is_array = isinstance(space, Box | MultiDiscrete | MultiBinary)
    return int(space.shape[0]) if is_array and space.shape else None


def space_row(space: Any, index: int) -> Any:
    """One agent's part of a space that has a `row_count`."""
    if isinstance(space, Tuple | tuple | list):
        return _from_size(as_gymnasium(space[index]))
    if isinstance(space, Dict):
        return Dict([(key, space_row(child, index)) for key, child in space.spaces.items()])
    if isinstance(space, Box):
        low, high = np.asarray(space.low[index]), np.asarray(space.high[index])
        return Box(low, high, space.shape[1:], space.dtype.type)  # type: ignore[union-attr,arg-type]
    if isinstance(space, MultiDiscrete):
        return space[index]
    return MultiBinary(space.shape[1:]) if len(space.shape) > 1 else Discrete(2)


def value_row(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        return {key: value_row(part, index) for key, part in value.items() if _has_rows(part)}
    return value[index]


def joined(space: Any, rows: Sequence[Any]) -> Any:
    """The inverse of `value_row`: one value of the space from each agent's."""
    if isinstance(space, Dict):
        return {key: joined(child, [x[key] for x in rows]) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(rows)
    return np.array(rows, space.dtype) if isinstance(space, Space) else list(rows)


def fits(space: Any, value: Any) -> bool:
    """Whether the value is laid out as one of this space."""
    if isinstance(space, Dict):
        return isinstance(value, Mapping)
    if isinstance(space, Tuple):
        is_parts = isinstance(value, tuple | list) and len(value) == len(space)
        return is_parts and all(map(fits, space.spaces, value))
    if isinstance(value, Mapping):  # beside a mask or the like
        return any(fits(space, part) for part in value.values())
    array = as_numbers(value)
    return array is not None and array.shape == space.shape


def is_one_per_agent(space: Any, seen: Any) -> bool:
    """Whether `seen` is several values of one agent's space."""
    if not isinstance(space, Space) or isinstance(space, Tuple):
        return False
    # An array with a leading axis of 1 is one agent's observation, loosely shaped.
    is_stack = getattr(seen, "ndim", 0) > 1 or getattr(seen, "dtype", None) == np.dtype(object)
    several = (is_stack and len(seen) > 1) or isinstance(seen, list | tuple)
    return several and len(seen) > 0 and all(fits(space, x) for x in seen)


def _has_rows(part: Any) -> bool:
    return isinstance(part, Mapping | list | tuple) or getattr(part, "ndim", 0) > 0


def _from_size(space: Any) -> Any:
    """The reference MAPPO gives a vector's space as a list that starts with its length."""
    if isinstance(space, list) and space and isinstance(space[0], int | np.integer):
        return Box(-np.inf, np.inf, (int(space[0]),), np.float32)
    return space
