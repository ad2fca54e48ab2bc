"""Native values, read into arrays and built from them, leaf by leaf."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from mappo.adapters.space_error import SpaceError
from mappo.adapters.varying import entries, unpadded
from mappo.errors import RunError
from mappo.padding import Varying
from mappo.spaces import Leaf, children, choices, leaves, nest
from mappo.trees import tree_map


def not_finite(name: str, values: Any) -> SpaceError:
    got = "NaN" if np.isnan(values).any() else "infinity"
    cure = "Fix the environment: one such number would spoil every weight."
    return SpaceError(name, "every number must be finite", got, cure, RunError)


def read_leaf(leaf: Leaf, value: Any) -> Any:
    """One leaf of a native value, fit to be assigned to an array of the leaf's shape and dtype."""
    try:
        for key in leaf.within.path if leaf.within else leaf.path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise _mismatch(leaf, "this part", "a value without it") from None
    if leaf.within:
        return _read_padded(leaf, leaf.within.entry, value)
    if type(value) is np.ndarray and value.shape == leaf.shape and value.dtype == leaf.array_dtype:
        return value
    if type(value) in (int, np.int64) and not leaf.shape and leaf.array_dtype.char == "l":
        return value
    array = as_numbers(value)
    if array is None:
        raise _mismatch(leaf, f"numbers of shape {leaf.shape}", f"{value!r:.60}")
    if array.shape != leaf.shape:
        if array.squeeze().shape != tuple(side for side in leaf.shape if side != 1):
            raise _mismatch(leaf, f"shape {leaf.shape}", str(array.shape))
        array = array.reshape(leaf.shape)
    if array.dtype.kind == "f" and leaf.array_dtype.kind != "f":
        check_finite(leaf, array)
        if (array != np.round(array)).any():
            raise _mismatch(leaf, f"whole numbers ({leaf.array_dtype})", "fractions")
    if leaf.array_dtype.kind in "iu" and not np.can_cast(array.dtype, leaf.array_dtype):
        _check_range(leaf, array)
    return array


def _read_padded(leaf: Leaf, entry: Leaf, value: Any) -> np.ndarray:
    array = np.full(leaf.shape, leaf.blank)
    for index, name, given in entries(leaf, value):
        try:
            array[index] = read_leaf(entry, given)
        except SpaceError as error:
            raise replace(error, name=name) from None
    return array


def _check_range(leaf: Leaf, array: np.ndarray) -> None:
    """Stored as it is, such a value would wrap around: -1 would become 255."""
    limits = np.iinfo(leaf.array_dtype)
    for value in (array.min(initial=0).item(), array.max(initial=0).item()):
        if not limits.min <= value <= limits.max:
            holds = f"{leaf.array_dtype}, which holds {limits.min} to {limits.max}"
            raise _mismatch(leaf, holds, f"{value:g}")


def refused(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    """Where `array [..., *shape]` is NaN, or an infinity that is not its Box's own bound."""
    wrong = ~np.isfinite(array)
    if wrong.any() and isinstance(leaf.space, Box):
        return wrong & (array != leaf.space.low) & (array != leaf.space.high)
    return wrong


def check_finite(leaf: Leaf, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and refused(leaf, array).any():
        raise not_finite(leaf.name, array)


def _mismatch(leaf: Leaf, declared: str, got: str) -> SpaceError:
    cure = "Return what the space declares, or change the space."
    name = leaf.within.name if leaf.within else leaf.name
    return SpaceError(name, f"the space declares {declared}", got, cure)


def as_numbers(value: Any) -> np.ndarray | None:
    """The value as one array of numbers, or None if it is no such thing."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind == "O":  # which may hold numbers or arrays all the same
            array = np.array(array.tolist())
    except ValueError:  # ragged
        return None
    return array if array.dtype.kind in "biuf" else None


def entry(value: Any, key: str) -> Any:
    """`value[key]`, or None. A key such as `a.b` also reaches into nested dicts."""
    if not isinstance(value, Mapping):
        return None
    if key in value:
        return value[key]
    first, dot, rest = key.partition(".")
    return entry(value.get(first), rest) if dot else None


def one_hot(space: Space, action: Any) -> Any:
    """The action with each Discrete as a one-hot, and a MultiDiscrete as one-hots end to end."""
    if isinstance(space, Dict | Tuple):
        parts = {key: one_hot(child, action[key]) for key, child in children(space)}
        return parts if isinstance(space, Dict) else tuple(parts.values())
    if not isinstance(space, Discrete | MultiDiscrete):
        return action
    sizes = choices(space)
    vector = np.zeros(sum(sizes), np.float32)
    vector[np.cumsum([0, *sizes[:-1]]) + np.ravel(action - space.start)] = 1
    return vector


def from_one_hot(space: Space, action: Any) -> Any:
    """The inverse of `one_hot`. What is no such vector is left as it is."""
    if isinstance(space, Dict | Tuple):
        try:
            return {key: from_one_hot(child, action[key]) for key, child in children(space)}
        except (KeyError, IndexError, TypeError):
            return action
    if not isinstance(space, Discrete | MultiDiscrete):
        return action
    sizes, vector = choices(space), as_numbers(action)
    if vector is None or vector.shape != (sum(sizes),):
        return action
    chosen = [part.argmax() for part in np.split(vector, np.cumsum(sizes)[:-1])]
    return np.reshape(chosen, np.shape(space.start)) + space.start


def value_builder(space: Space, arrays: Iterator[np.ndarray]) -> Callable[[Any], Any]:
    """A function from an index to the native value that one array per leaf holds there.

    Every value is fresh, since some environments write into their actions.
    """
    if isinstance(space, Discrete):
        return next(arrays).item
    if isinstance(space, Varying):
        tree = nest(space, [next(arrays) for _ in leaves(space)])
        return lambda index: unpadded(space, tree_map(lambda x: x[index], tree))
    if isinstance(space, Dict | Tuple):
        parts = {key: value_builder(child, arrays) for key, child in children(space)}
        if isinstance(space, Dict):
            return lambda index: {key: part(index) for key, part in parts.items()}
        return lambda index: tuple(part(index) for part in parts.values())
    array = next(arrays)
    return lambda index: np.array(array[index], space.dtype)
