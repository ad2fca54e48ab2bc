"""The state of a VMAS environment, which is spread over the attributes of many objects."""

import inspect
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

PLAIN = (str, bytes, int, float, type(None), np.generic, set, frozenset, torch.device)


class MergeError(Exception):
    """Why a full reset cannot stand in for `reset_at`."""


class Held(NamedTuple):
    """A tensor, which is `owner[key]`."""

    owner: Any
    key: Any
    tensor: Tensor


class Contents:
    """All that can be reached from an environment's scenario, by paths like `scenario.goals[0]`."""

    def __init__(self, env: Any) -> None:
        self.tensors = {"steps": Held(vars(env), "steps", env.steps)}
        self.containers: list[Any] = []
        self.others: dict[str, Any] = {}
        seen = {id(env): "env"}
        queue: deque[tuple[str, Any, Any]] = deque([("scenario", vars(env), "scenario")])
        while queue:
            path, owner, key = queue.popleft()
            value = owner[key]
            if isinstance(value, Tensor):
                self.tensors[path] = Held(owner, key, value)
            elif id(value) in seen:
                self.others[path] = seen[id(value)]
            elif isinstance(value, np.ndarray | set):
                self.others[path] = value.copy()
                self.containers.append(value)
            elif isinstance(value, dict | list | deque | tuple) or _has_state(value):
                self.others[path] = type(value)
                if not isinstance(value, tuple):  # Python shares equal tuples as it likes
                    seen[id(value)] = path
                    self.containers.append(_container(value))
                queue.extend(_children(path, value))
            else:
                self.others[path] = value

    def check_same_but_for_tensors(self, new: "Contents") -> None:
        for path in (*self.others, *new.others):
            there = path in self.others and path in new.others
            if not there or not _equal(self.others[path], new.others[path]):
                raise MergeError(f"a full reset changes {path}, which all environments share")
        for path in (*self.tensors, *new.tensors):
            if path not in self.tensors or path not in new.tensors:
                raise MergeError(f"a full reset adds or removes {path}")
            a, b = self.tensors[path].tensor, new.tensors[path].tensor
            if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
                raise MergeError(f"a full reset changes the shape, dtype or device of {path}")


class WorldState:
    """A copy of an environment's state, to go back to in all of its batch or in a part."""

    @torch.no_grad()
    def __init__(self, env: Any) -> None:
        self._env = env
        self.contents = Contents(env)
        self.values = {path: held.tensor.clone() for path, held in self.contents.tensors.items()}
        self._copies = [container.copy() for container in self.contents.containers]

    @torch.no_grad()
    def restore(self) -> None:
        for container, copy in zip(self.contents.containers, self._copies, strict=True):
            if _same_entries(container, copy):  # it may be read-only, or in use by a thread
                continue
            if isinstance(container, np.ndarray):
                container[...] = copy
            else:
                container.clear()
                (container.update if isinstance(copy, dict | set) else container.extend)(copy)
        self._env.steps = self.contents.tensors["steps"].tensor
        for path, held in self.contents.tensors.items():
            if not _is_expanded(held.tensor):
                held.tensor.copy_(self.values[path])

    @torch.no_grad()
    def restore_except(self, ended: Tensor) -> None:
        """Go back in the environments that have not `ended`, or raise before any change."""
        now = Contents(self._env)
        self.contents.check_same_but_for_tensors(now)
        rebound, in_place, shared = [], [], {}
        for path, held in now.tensors.items():
            kept = held.tensor is self.contents.tensors[path].tensor
            batched = held.tensor.shape[:1] == ended.shape and held.tensor.device == ended.device
            if not batched or (
                _is_expanded(held.tensor) if kept else isinstance(held.owner, tuple)
            ):
                shared[path] = held.tensor
            elif kept:
                in_place.append(path)
            else:
                rebound.append(path)
        self._check_unchanged(shared)
        # A new tensor may be held in two places that differed before, so it is not written to.
        for path in rebound:
            owner, key, tensor = now.tensors[path]
            owner[key] = where_ended(ended, tensor, self.values[path])
        # A tensor that was kept may have views, which must go on following it.
        for path in in_place:
            tensor = now.tensors[path].tensor
            tensor.copy_(where_ended(ended, tensor, self.values[path]))

    def _check_unchanged(self, tensors: dict[str, Tensor]) -> None:
        for device in {tensor.device for tensor in tensors.values()}:  # one read for each
            paths = [path for path, tensor in tensors.items() if tensor.device == device]
            changed = torch.stack([(tensors[p] != self.values[p]).any() for p in paths]).tolist()
            if any(changed):
                path = paths[changed.index(True)]
                raise MergeError(f"a full reset changes {path}, which cannot be set row by row")


def where_ended(ended: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(ended.view(-1, *[1] * (new.ndim - 1)), new, old)


def _has_state(value: Any) -> bool:
    code = isinstance(value, type | ModuleType | Enum) or inspect.isroutine(value)
    return hasattr(value, "__dict__") and not code


def _container(value: Any) -> Any:
    return value if isinstance(value, dict | list | deque | tuple) else vars(value)


def _children(path: str, value: Any) -> Iterator[tuple[str, Any, Any]]:
    owner = _container(value)
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        if owner is not value:
            yield f"{path}.{key}", owner, key
        else:
            yield f"{path}[{key!r}]", owner, key


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and a == b)


def _same_entries(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | set):
        return _equal(a, b)
    if isinstance(a, dict):
        a, b = [*a, *a.values()], [*b, *b.values()]
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _is_expanded(tensor: Tensor) -> bool:
    """Its entries share memory, so torch refuses to write to it."""
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
