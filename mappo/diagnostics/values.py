"""Where a value differs from its space. Training converts what it can, and checks no bounds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from mappo.adapters.probe import Reading
from mappo.adapters.values import SpaceError, not_finite, read_leaf, refused
from mappo.adapters.varying import entries
from mappo.padding import Varying
from mappo.spaces import Leaf, children, leaves
from mappo.trees import Path, path_name, tree_get

HUGE = 1e12  # a reading that is likelier a marker than a measurement
_CLIPPED = "Standardising clips it, but a model that reads raw observations gets it as it is."


@dataclass
class Harmless(SpaceError):
    """Training goes on, and the `cure` says how."""


def differences(reading: Reading) -> Iterator[SpaceError]:
    yield from _undeclared(reading.space, reading.value, reading.name)
    for leaf in leaves(reading.space, reading.name):
        try:
            if reading.stacked:
                yield from _numbers(leaf, tree_get(reading.value, leaf.path))
            else:
                yield from _native(leaf, reading.value)
        except SpaceError as error:
            yield error


def _native(leaf: Leaf, value: Any) -> Iterator[SpaceError]:
    read_leaf(leaf, value)
    if leaf.within is None:
        yield from _leaf(leaf, tree_get(value, leaf.path))
        return
    for _, name, given in entries(leaf, tree_get(value, leaf.within.path)):
        any_item = re.sub(r"\[\d+\]", "[i]", name.removeprefix(leaf.within.name))
        yield from _leaf(replace(leaf.within.entry, name=leaf.within.name + any_item), given)


def _leaf(leaf: Leaf, given: Any) -> Iterator[SpaceError]:
    array, dtype = np.asarray(read_leaf(replace(leaf, path=()), given)), leaf.space.dtype
    if np.shape(given) != leaf.shape:
        declared = f"the space declares shape {leaf.shape}"
        yield Harmless(leaf.name, declared, str(np.shape(given)), "It is reshaped.")
    # Python's own numbers have no dtype to get wrong, and any integer will do as a choice.
    exact = isinstance(leaf.space, Box) or array.dtype.kind == "f"
    if hasattr(given, "dtype") and exact and array.dtype != dtype:
        declared = f"the space declares {dtype}"
        yield Harmless(leaf.name, declared, str(array.dtype), "It is converted.")
    yield from _numbers(leaf, array)


def _undeclared(space: Space, value: Any, root: str, path: Path = ()) -> Iterator[SpaceError]:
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
            yield from _undeclared(declared[key], value[key], root, (*path, key))
        else:
            name, outcome = path_name(root, (*path, key)), "No model sees what it does not declare."
            yield Harmless(name, "the space has no such part", "", outcome)


def _numbers(leaf: Leaf, array: np.ndarray) -> Iterator[SpaceError]:
    """`array` may have more axes in front."""
    space = leaf.space
    if refused(leaf, array).any():
        yield not_finite(leaf.name, array)
        return
    if (largest := float(np.abs(array).max(initial=0))) >= HUGE:
        yield Harmless(leaf.name, f"it has a reading of size {largest:g}", "", _CLIPPED)
    if isinstance(space, Box):
        low, high = space.low, space.high
        array = array.astype(space.dtype) if space.dtype.kind == "f" else array
    else:
        low = np.reshape(leaf.starts, leaf.shape)
        high = low + np.reshape(leaf.choices, leaf.shape) - 1
    if (outside := (array < low) | (array > high)).any():
        value, low, high = (np.broadcast_to(x, array.shape)[outside][0] for x in (array, low, high))
        declared = f"the space declares {low:g} to {high:g}"
        if leaf.one_hot:
            yield SpaceError(leaf.name, declared, f"{value:g}", "Widen the space.")
        else:
            yield Harmless(leaf.name, declared, f"{value:g}", "It is used as it is.")
