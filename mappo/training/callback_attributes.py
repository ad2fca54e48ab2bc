"""The state of a callback that has no `state_dict`: those of its attributes that training changes.

That covers plain values, random generators, whatever has a `state_dict` itself, and the attributes
of the user's own objects. If training changes anything else, such as an open file, nothing is
restored, since half of a state is one that the callback has never been in.
"""

import copy
import random
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mappo.algorithm.batch import Estimates
from mappo.algorithm.loss_inputs import ActorPass, CriticPass
from mappo.algorithm.rollout import Rollout
from mappo.callbacks import Callback
from mappo.errors import listing, warn
from mappo.run.in_code import CONSTRUCTED_WITH
from mappo.run.plain_state import LazyState, PlainState, State
from mappo.system.imports import is_own

Path = tuple[Any, ...]  # of attributes and keys, from the callback
# A copy is taken after every update, so it shares the items of a long log, and all of a data set.
MOST_ITEMS, MOST_NUMBERS, DEEPEST = 64, 1 << 22, 6
_INTERNAL = {CONSTRUCTED_WITH, *vars(nn.Module())}
_PASSING = (Rollout, Estimates, ActorPass, CriticPass)  # which every update hands over anew
_SCALARS = (type(None), int, float, str)


class Value(NamedTuple):
    is_state: bool  # of an object that keeps one, and not the attribute itself
    content: Any


class CallbackAttributes:
    def __init__(
        self, name: str, callback: Any, saved_elsewhere: Callable[[], Container[int]]
    ) -> None:
        """`saved_elsewhere` gives the ids of the modules and parameters that the trainer saves."""
        self._name, self._callback, self._saved_elsewhere = name, callback, saved_elsewhere
        self._given = {path: _mark(x) for path, x in self._values().items()}
        self._at_start = self._given  # after `on_start`
        self._trained: set[Path] = set()  # changed by training before a resume

    def after_start(self) -> None:
        self._at_start = {path: _mark(x) for path, x in self._values().items()}

    def state_dict(self) -> State:
        values = self._values()
        return LazyState(values, partial(self._to_store, values))

    def load_state_dict(self, state: State, device: torch.device, strict: bool) -> None:
        """A resume calls this before `on_start`, and `strict` after it."""
        if isinstance(state, LazyState):  # which has all attributes, as they were in this process
            values = state.live
            for path, _ in list(self._walk()):
                if len(path) == 1 and path not in values:  # the abandoned update has added it
                    delattr(self._callback, path[0])
        else:
            values = self._to_load(state.value(device), after_start=strict)
        missing = []
        for path, value in values.items():
            try:
                _put(self._callback, path, value)
            except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
                missing.append(path)
        if missing and strict:
            self._warn(f"has no place for its saved {_named(missing)}")

    def _to_store(self, values: dict[Path, Value]) -> PlainState:
        """What differs from how it was given, and for each whether training has changed it."""
        holders = {path[:end] for path in self._at_start for end in range(len(path) + 1)}
        holders.add(())  # the callback itself, which may start with no attribute
        entries, lost = [], []
        for path, value in values.items():
            mark = _mark(value)
            trained = path in self._trained or mark != self._at_start.get(path)
            can_be_rebuilt = (path if value.is_state else path[:-1]) in holders
            if not (isinstance(mark, int) and can_be_rebuilt and not [*_foreign(path)]):
                lost += [path[:1]] if trained else []
            elif trained or mark != self._given.get(path):
                given = self._given.get(path)
                entries.append(
                    [path, tuple(value), trained, given if isinstance(given, int) else None]
                )
        stored = {"entries": [] if lost else entries, "lost": list(dict.fromkeys(lost))}
        return PlainState.copy_of(stored | {"arguments": self._arguments()}, self._name)

    def _to_load(self, stored: dict[str, Any], after_start: bool) -> dict[Path, Value]:
        if stored["lost"] and after_start:
            self._warn(
                f"starts afresh, since a checkpoint cannot hold its {_named(stored['lost'])}"
            )
        values, other_arguments = {}, stored["arguments"] != self._arguments()
        for path, (is_state, content), trained, given in stored["entries"]:
            if other_arguments and not is_state and given != self._given.get(path):
                continue  # the user has given it another value
            if trained:
                self._trained.add(path)
            # What `on_start` alone has set, such as a path or a schedule, it may set anew.
            if trained or is_state or not after_start:
                values[path] = Value(is_state, content)
        return values

    def _arguments(self) -> dict[str, str]:
        return getattr(self._callback, CONSTRUCTED_WITH, [{}])[0]

    def _warn(self, problem: str) -> None:
        warn([f"callbacks.{self._name} {problem}. Give it state_dict and load_state_dict."])

    def _walk(self) -> Iterator[tuple[Path, Any]]:
        elsewhere, seen = self._saved_elsewhere(), {id(self._callback)}

        def leaves(path: Path, holder: Any) -> Iterator[tuple[Path, Any]]:
            for key, x in _children(holder):
                if id(x) in elsewhere or id(x) in seen or isinstance(x, _PASSING):
                    continue
                if len(path) < DEEPEST and _is_gone_through(x):
                    seen.add(id(x))
                    yield from leaves((*path, key), x)
                else:
                    yield (*path, key), x

        return leaves((), self._callback)

    def _values(self) -> dict[Path, Value]:
        values = {}
        for path, x in self._walk():
            access = _state_access(x)
            values[path] = Value(bool(access), _copied(access[0]() if access else x))
        return values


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


def _put(callback: Any, path: Path, saved: Value) -> None:
    """What others may refer to, such as a list or a parameter, is filled in place."""
    holder, (is_state, value) = callback, saved
    for key in path[:-1]:
        holder = dict(_children(holder))[key]
    present, value = dict(_children(holder)).get(path[-1]), _copied(value)
    if is_state:
        (_state_access(present) or ())[1](value)  # type: ignore[misc]
    elif isinstance(present, Tensor) and present.requires_grad and present.is_leaf:
        present.detach().copy_(value)
    elif isinstance(present, list | deque | dict | set) and isinstance(present, type(value)):
        present.clear()
        present.extend(value) if isinstance(present, list | deque) else present.update(value)
    elif isinstance(holder, dict | list):
        holder[path[-1]] = value
    elif not isinstance(holder, tuple):
        vars(holder)[path[-1]] = value


def _mark(value: Value) -> int | tuple[int, ...]:
    """Changes when the value does. It is a checksum, unless a checkpoint cannot hold the value."""
    foreign = tuple(map(id, _foreign(value.content)))
    with suppress(ValueError, RuntimeError):  # a UsageError, or a tensor that has no numbers yet
        return foreign or PlainState.copy_of(value.content, "").checksum()
    return ()


def _foreign(x: Any, depth: int = 2 * DEEPEST) -> Iterator[Any]:
    """The objects in it that would not come back from a checkpoint as they are."""
    if depth and (isinstance(x, dict | list | set | deque) or type(x) is tuple):
        for item in x.items() if isinstance(x, dict) else x:
            yield from _foreign(item, depth - 1)
    elif not (type(x) in (*_SCALARS, bool) or isinstance(x, Tensor | np.ndarray | np.generic)):
        yield x


def _named(paths: list[Path]) -> str:
    return listing(".".join(map(str, path)) for path in paths)
