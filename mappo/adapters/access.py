"""How `trainer.envs` gets at the user's own objects behind an opened environment."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from mappo.adapters.reach import Request, is_tensor, repeat
from mappo.errors import MappoWarning, UsageError


class Access(Protocol):
    def carry_out(self, request: Request) -> tuple[Any, ...]:
        """Returns a result for each environment."""

    def values_for(self, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        """A list that was given to `set_attr`, as one value for all or as one for each."""

    def follow(self, history: Sequence[Request], seed: int) -> None:
        """Bring environments that have just been opened to where these requests left others."""


class Adapter(ABC):
    """An opened environment that stands in front of the user's own, and declares the way there."""

    @abstractmethod
    def access(self) -> Access: ...


def access_to(env: Any) -> Access:
    """A tensor task has no adapter: it is the user's own object."""
    return env.access() if isinstance(env, Adapter) else DirectAccess(env, env)


class DirectAccess:
    """To a batch that is one object in this process."""

    def __init__(self, env: Any, target: Any) -> None:
        self._env, self._target = env, target

    def carry_out(self, request: Request) -> tuple[Any, ...]:
        messages: dict[str, str] = {}
        result = request.carry_out(self._target, 0, messages)
        _warn(messages)
        return (result,)

    def values_for(self, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        if len(values) == 1:
            return tuple(values)
        if is_tensor(Request("set_attr", name).present_value(self._target)):
            return (values,)
        raise not_one_each(name, len(values), 1, "a batched environment is one object")

    def follow(self, history: Sequence[Request], seed: int) -> None:
        if history:
            messages: dict[str, str] = {}
            self._env.reset(seed)  # the requests were made on a task that had been reset
            repeat(history, self._target, 0, messages)
            _warn(messages)


class NoAccess:
    def __init__(self, why: str) -> None:
        self._why = why

    def carry_out(self, request: Request) -> tuple[Any, ...]:
        raise UsageError(self._why)

    def values_for(self, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        raise UsageError(self._why)

    def follow(self, history: Sequence[Request], seed: int) -> None:
        if history:
            raise UsageError(self._why)


def not_one_each(name: str, given: int, needed: int, why: str) -> UsageError:
    return UsageError(
        f"trainer.envs.set_attr({name!r}): a list or a tuple holds one value per environment. This "
        f"one has {given}, but {why}. To set the whole of it, give [value] * {needed}."
    )


def _warn(messages: dict[str, str]) -> None:
    for message in messages.values():
        warnings.warn(message, MappoWarning, stacklevel=5)
