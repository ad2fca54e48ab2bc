"""The state of a callback that has no `state_dict`: those of its attributes that training changes.

That covers plain values, random generators, whatever has a `state_dict` itself, and the attributes
of the user's own objects. Anything else, such as an open file, is left as it is.
"""

import copy
import random
import warnings
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mappo.callbacks import Callback
from mappo.errors import MappoWarning, listing
from mappo.run.in_code import CONSTRUCTED_WITH
from mappo.run.plain_state import LazyState, PlainState, State
from mappo.system.imports import is_own

Path = tuple[Any, ...]  # of attributes and keys, from the callback
# A copy is taken after every update, so it shares the items of a long log, and all of a data set.
MOST_ITEMS, MOST_NUMBERS, DEEPEST = 64, 1 << 22, 6
_INTERNAL = {CONSTRUCTED_WITH, *vars(nn.Module())}
_SCALARS = (type(None), int, float, str)


class CallbackAttributes:
    def __init__(
        self, name: str, callback: Any, saved_elsewhere: Callable[[], Container[int]]
    ) -> None:
        """`saved_elsewhere` gives the ids of the modules and parameters that the trainer saves."""
        self._name, self._callback, self._saved_elsewhere = name, callback, saved_elsewhere
        # What is still as it was given is not stored, so that a resume may give other arguments.
        self._unchanged = {path: _checksum(x) for path, x in self._values().items()}
        self._loaded: set[Path] = set()

    def after_start(self) -> None:
        """A number or a text that only `on_start` sets, such as a time or a path, is set anew."""
        scalars = {path: x for path, x in self._values().items() if isinstance(x[1], _SCALARS)}
        self._unchanged |= {path: _checksum(x) for path, x in scalars.items()}

    def state_dict(self) -> State:
        values = self._values()
        return LazyState(values, partial(self._to_store, values))

    def load_state_dict(self, state: State, device: torch.device, strict: bool) -> None:
        values, missing = dict(state.value(device)), []
        if isinstance(state, LazyState):  # which has all attributes, and not only the changed ones
            for path, _ in list(self._walk()):
                if len(path) == 1 and path not in values:  # the abandoned update has added it
                    delattr(self._callback, path[0])
        else:
            self._loaded |= values.keys()
        for path, value in values.items():
            try:
                _put(self._callback, path, value)
            except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
                missing.append(".".join(map(str, path)))
        if missing and strict:
            message = (
                f"callbacks.{self._name} has no place for its saved {listing(missing)}. Make them "
                "in its constructor or in on_start, or give it state_dict and load_state_dict."
            )
            warnings.warn(message, MappoWarning, stacklevel=2)

    def _walk(self) -> Iterator[tuple[Path, Any]]:
        elsewhere, seen = self._saved_elsewhere(), {id(self._callback)}

        def leaves(path: Path, holder: Any) -> Iterator[tuple[Path, Any]]:
            for key, x in _children(holder):
                if id(x) in elsewhere or id(x) in seen:
                    continue
                if len(path) < DEEPEST and _is_gone_through(x):
                    seen.add(id(x))
                    yield from leaves((*path, key), x)
                else:
                    yield (*path, key), x

        return leaves((), self._callback)

    def _values(self) -> dict[Path, Any]:
        values = {}
        for path, x in self._walk():
            access = _state_access(x)
            values[path] = (True, _copied(access[0]())) if access else (False, _copied(x))
        return values

    def _to_store(self, values: dict[Path, Any]) -> PlainState:
        checksums = {path: _checksum(path) and _checksum(x) for path, x in values.items()}
        changed = {
            path: values[path]
            for path, checksum in checksums.items()
            if checksum and (path in self._loaded or checksum != self._unchanged.get(path))
        }
        return PlainState.copy_of(list(changed.items()), self._name)


def _children(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, dict | list | tuple):
        return list(holder.items() if isinstance(holder, dict) else enumerate(holder))
    return [(k, x) for k, x in getattr(holder, "__dict__", {}).items() if k not in _INTERNAL]


def _is_gone_through(x: Any, depth: int = 3) -> bool:
    """Whether it is one of the user's objects, or a short container that holds objects."""
    if isinstance(x, dict | list | tuple):
        items = islice(x.values() if isinstance(x, dict) else x, MOST_ITEMS)
        holds = (_state_access(item) or _is_gone_through(item, depth - 1) for item in items)
        return depth > 0 and len(x) <= MOST_ITEMS and any(holds)
    if isinstance(x, (*_SCALARS, type)) or _state_access(x) or not hasattr(x, "__dict__"):
        return False
    return isinstance(x, SimpleNamespace) or is_own(type(x))


def _state_access(x: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and to set the state of an object that keeps one."""
    if isinstance(x, (*_SCALARS, Callback)):
        return None
    if isinstance(x, np.random.Generator):
        return partial(getattr, x.bit_generator, "state"), partial(
            setattr, x.bit_generator, "state"
        )
    if isinstance(x, np.random.RandomState | torch.Generator):
        return x.get_state, x.set_state
    if type(x) is random.Random:
        return x.getstate, x.setstate
    if hasattr(type(x), "state_dict") and hasattr(type(x), "load_state_dict"):
        return x.state_dict, x.load_state_dict
    return None


def _copied(x: Any, depth: int = DEEPEST) -> Any:
    if isinstance(x, Tensor):
        return x if is_lazy(x) or x.numel() > MOST_NUMBERS else x.detach().clone()
    if isinstance(x, np.ndarray):
        return x if x.size > MOST_NUMBERS else x.copy()
    if type(x) is tuple and depth and len(x) <= MOST_ITEMS:
        return tuple(_copied(item, depth - 1) for item in x)
    if not isinstance(x, dict | list | set | deque):
        return x
    own = copy.copy(x)
    # A model's state has many entries, and each is a tensor that changes in place.
    if depth and not isinstance(own, set) and (len(own) <= MOST_ITEMS or isinstance(own, dict)):
        for key in list(own) if isinstance(own, dict) else range(len(own)):
            own[key] = _copied(own[key], depth - 1)
    return own


def _put(callback: Any, path: Path, saved: tuple[bool, Any]) -> None:
    """What others may refer to, such as a list or a parameter, is filled in place."""
    holder, (is_state, value) = callback, saved
    for key in path[:-1]:
        holder = dict(_children(holder))[key]
    present, value = dict(_children(holder)).get(path[-1]), _copied(value)
    if is_state:
        (_state_access(present) or ())[1](value)  # type: ignore[misc]
    elif isinstance(present, Tensor) and present.requires_grad and present.is_leaf:
        present.detach().copy_(value)
    elif isinstance(present, list | deque | dict | set) and isinstance(value, type(present)):
        present.clear()
        present.extend(value) if isinstance(present, list | deque) else present.update(value)
    elif isinstance(holder, dict | list):
        holder[path[-1]] = value
    elif not isinstance(holder, tuple):
        vars(holder)[path[-1]] = value


def _checksum(x: Any) -> int | None:
    """None for what a checkpoint cannot hold."""
    with suppress(ValueError, RuntimeError):  # a UsageError, or a tensor that has no numbers yet
        return PlainState.copy_of(x, "").checksum() + 1
    return None
