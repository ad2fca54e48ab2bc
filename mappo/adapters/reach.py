"""Calling a method of a running environment, or setting an attribute, behind its wrappers."""

import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mappo.errors import UsageError
from mappo.system.imports import nearest

# Where a wrapper keeps what it wraps, and where mpe2 and VMAS keep a game's rules.
_INNER = ("env", "aec_env", "par_env", "_env", "unwrapped", "scenario")
_SPACES = ("action_space", "action_spaces")
_ABSENT = object()


class NoSuchAttribute(UsageError, AttributeError):
    """Also what Gymnasium's vector environments raise."""


@dataclass(frozen=True)
class Request:
    """One use of `trainer.envs`."""

    method: Literal["call", "query", "get_attr", "set_attr"]
    name: str  # may have dots
    args: tuple[Any, ...] = ()  # for `set_attr`: one value for all, or one per environment
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"trainer.envs.{self.method}({self.name!r})"

    def carry_out(self, env: Any, index: int, warnings: dict[str, str]) -> Any:
        """On the environment with this index. Adds to `warnings`, which are by topic."""
        owner, name = self._owner(env)
        if self.method == "set_attr":
            if not hasattr(owner, name):
                warnings[f"attribute {self.name}"] = (
                    f"{self}: the environment had no such attribute, so it may never read it."
                    f"{_suggestion(name, env)} Define it in the constructor."
                )
            return self._set(owner, name, own_copy(self.args[index if len(self.args) > 1 else 0]))
        value = self._get(owner, name)
        if callable(value):
            value = value(*own_copy(self.args), **own_copy(self.kwargs))
        elif self.args or self.kwargs:
            raise UsageError(f"{self}: it is a {type(value).__name__}, not a method. Use set_attr.")
        return own_copy(value)

    def present_value(self, env: Any) -> Any:
        return getattr(*self._owner(env), None)

    def _owner(self, env: Any) -> tuple[Any, str]:
        """The object that holds the last part of the name.

        A wrapper passes on the reading of an attribute but not the writing, so `hasattr` would not
        tell where it must be set.
        """
        first, *rest = self.name.split(".")
        found = list(layers(env))
        holders = [x for x in found if _has(x, first)]
        forwarders = [x for x in reversed(found) if not holders and hasattr(x, first)]
        owner, name = [*holders, *forwarders, getattr(env, "unwrapped", env)][0], first
        for part in rest:
            owner, name = self._get(owner, name), part
        return owner, name

    def _get(self, owner: Any, name: str) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            if _has(owner, name):
                raise  # from inside a property
        kind, hint = type(owner).__name__, _suggestion(name, owner)
        raise NoSuchAttribute(f"{self}: {kind} has no attribute {name!r}.{hint}")

    def _set(self, owner: Any, name: str, value: Any) -> None:
        """A tensor keeps its memory, which a CUDA graph or a task's saved state may point to."""
        old = inspect.getattr_static(owner, name, None)
        if old is None and hasattr(owner, "_buffers"):  # of an `nn.Module`
            old = getattr(owner, name, None)
        if is_tensor(old) and not (is_tensor(value) and value.ndim and value.shape != old.shape):
            return self._fill(old, value)
        try:
            setattr(owner, name, value)
        except AttributeError as error:
            raise UsageError(
                f"{self}: {error}. Give the environment a method, and call it."
            ) from None

    def _fill(self, tensor: Any, value: Any) -> None:
        torch = sys.modules["torch"]
        try:
            given = value if is_tensor(value) else torch.from_numpy(np.array(value))
            if not (tensor.is_floating_point() or given.to(tensor.dtype).eq(given).all()):
                raise TypeError("the value would be rounded")
            with torch.inference_mode():
                tensor.copy_(given)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self}: the attribute is a {tensor.dtype} tensor of shape {tuple(tensor.shape)}, "
                f"which cannot take {value!r:.60} ({error}). Give numbers that fit it."
            ) from None


def repeat(history: Sequence[Request], env: Any, index: int, warnings: dict[str, str]) -> None:
    """Make a new environment what earlier requests had made of the one before it."""
    for request in history:
        try:
            request.carry_out(env, index, warnings)
        except Exception as error:
            warnings[f"repeat {request.name}"] = (
                f"{request} failed when it was repeated on a new environment, which goes on "
                f"without it: {type(error).__name__}: {error}"
            )


def layers(env: Any) -> Iterator[Any]:
    """The environment, and then whatever it wraps, from the outside in."""
    found = [env]
    for layer in found:
        yield layer
        for name in _INNER:
            if inspect.getattr_static(layer, name, None) is not None:
                inner = getattr(layer, name, None)
                if hasattr(inner, "__dict__") and not any(inner is x for x in found):
                    found.append(inner)


def games_within(env: Any) -> list[Any]:
    """The environment, and each that it wraps under any name. Only their classes are asked."""
    found = [env]
    for layer in found:
        for name, inner in getattr(layer, "__dict__", {}).items():
            plays = all(callable(getattr(type(inner), x, None)) for x in ("reset", "step"))
            wrapped = plays and (name in _INNER or any(_has(inner, x) for x in _SPACES))
            if wrapped and not any(inner is x for x in found):
                found.append(inner)
    return found


def _has(owner: Any, name: str) -> bool:
    return inspect.getattr_static(owner, name, _ABSENT) is not _ABSENT


def own_copy(value: Any) -> Any:
    """Data is copied as it is on the way to a worker, so that nobody shares it by accident."""
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if type(value) is dict:
        return {key: own_copy(x) for key, x in value.items()}
    if is_tensor(value):
        return value.detach().clone()
    return copy.deepcopy(value) if isinstance(value, np.ndarray | set) else value


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _suggestion(name: str, env: Any) -> str:
    return nearest(name, {known for layer in layers(env) for known in dir(layer)} - {name})
