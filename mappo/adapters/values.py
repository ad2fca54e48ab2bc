"""Native values, read into arrays and built from them, leaf by leaf."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from mappo.errors import MappoError, RunError, UsageError
from mappo.trees import Path, path_name

# As in `mappo.spaces`, which a worker does not import.
_WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


@dataclass
class SpaceError(Exception):
    """A value that breaks its declaration. Whoever catches it knows whose it is, and from when."""

    name: str
    expected: str
    got: str
    cure: str
    kind: type[MappoError] = UsageError

    def error(self, owner: str, source: str) -> MappoError:
        where = f"{owner}, {self.name}" if owner else self.name
        return self.kind(f"{where}: {self.expected}, but {source} {self.got}. {self.cure}")


def not_finite(name: str, values: Any) -> SpaceError:
    got = "NaN" if np.isnan(values).any() else "infinity"
    cure = "Fix the environment: one such number would spoil every weight."
    return SpaceError(name, "every number must be finite", got, cure, RunError)


@dataclass(frozen=True)
class Field:
    """One leaf of a space, as it is stored."""

    name: str  # as a user would index it
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    space: Any

    def read(self, value: Any) -> Any:
        """This leaf of a native value, fit to be assigned to an array of this shape and dtype."""
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise self._space_error("this part", "a value without it") from None
        if type(value) is np.ndarray and value.shape == self.shape and value.dtype == self.dtype:
            return value
        if type(value) in (int, np.int64) and not self.shape and self.dtype.char == "l":
            return value
        return self._converted(value)

    def refused(self, array: np.ndarray) -> np.ndarray:
        """Where `array [..., *shape]` is NaN, or an infinity that is not its Box's own bound."""
        wrong = ~np.isfinite(array)
        if wrong.any() and isinstance(self.space, Box):
            return wrong & (array != self.space.low) & (array != self.space.high)
        return wrong

    def check_finite(self, array: np.ndarray) -> None:
        if array.dtype.kind == "f" and self.refused(array).any():
            raise not_finite(self.name, array)

    def _converted(self, value: Any) -> np.ndarray:
        array = as_numbers(value)
        if array is None:
            raise self._space_error(f"numbers of shape {self.shape}", f"{value!r:.60}")
        if array.shape != self.shape:
            if array.squeeze().shape != tuple(side for side in self.shape if side != 1):
                raise self._space_error(f"shape {self.shape}", str(array.shape))
            array = array.reshape(self.shape)
        if array.dtype.kind == "f" and self.dtype.kind != "f":
            self.check_finite(array)
            if (array != np.round(array)).any():
                raise self._space_error(f"whole numbers ({self.dtype})", "fractions")
        return array

    def _space_error(self, declared: str, got: str) -> SpaceError:
        cure = "Return what the space declares, or change the space."
        return SpaceError(self.name, f"the space declares {declared}", got, cure)


def as_numbers(value: Any) -> np.ndarray | None:
    """The value as one array of numbers, or None if it is no such thing."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:  # ragged
        return None
    return array if array.dtype.kind in "biuf" else None


def fields(space: Any, root: str = "", path: Path = ()) -> list[Field]:
    """The leaves of a space, in its own order."""
    if isinstance(space, Dict | Tuple):
        return [f for key, child in children(space) for f in fields(child, root, (*path, key))]
    name = np.dtype(space.dtype).name
    shape = tuple(int(side) for side in space.shape)
    return [Field(path_name(root, path), path, shape, np.dtype(_WIDENED.get(name, name)), space)]


def children(space: Dict | Tuple) -> list[tuple[Any, Space]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def value_builder(space: Space, arrays: Iterator[np.ndarray]) -> Callable[[Any], Any]:
    """A function from an index to the native value that one array per leaf holds there.

    Every value is fresh, since some environments write into their actions.
    """
    if isinstance(space, Dict | Tuple):
        parts = {key: value_builder(child, arrays) for key, child in children(space)}
        if isinstance(space, Dict):
            return lambda index: {key: part(index) for key, part in parts.items()}
        return lambda index: tuple(part(index) for part in parts.values())
    array = next(arrays)
    if isinstance(space, Discrete):
        return array.item
    return lambda index: np.array(array[index], space.dtype)
