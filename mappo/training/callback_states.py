"""The state of a run's callbacks, on its way into a checkpoint and back."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from mappo.errors import MappoWarning
from mappo.run.plain_state import PlainState
from mappo.training.callback_parameters import own_optimizers

States = dict[str, PlainState | None]  # by name; None for one that could not be stored


class CallbackStates:
    def __init__(self, callbacks: Mapping[str, Any], device: torch.device) -> None:
        self._device = device
        self.problem: Exception | None = None
        self._callbacks = {name: x for name, x in callbacks.items() if _keeps_state(name, x)}
        self._stateless = {k: x for k, x in callbacks.items() if k not in self._callbacks}

    def copy(self) -> States:
        """A state that cannot be had is left out, and becomes `problem`. The weights come first."""
        states: States = dict.fromkeys(self._callbacks)
        for name, callback in self._callbacks.items():
            try:
                where = f"callbacks.{name}: state_dict()"
                states[name] = PlainState.copy_of(callback.state_dict(), where)
            except Exception as error:
                self.problem = error
        return states

    def load(self, states: States) -> None:
        for name, callback in self._callbacks.items():
            if state := states.get(name):
                callback.load_state_dict(state.value(self._device))

    @contextmanager
    def around_start(self, states: States) -> Iterator[None]:
        """Load before `on_start`, which may use the state, and after it, if it makes it anew."""
        for name in [name for name, state in states.items() if state is None]:
            message = f"The checkpoint lacks the state of callbacks.{name}, which starts afresh."
            warnings.warn(message, MappoWarning, stacklevel=2)
        for name, state in states.items():
            with suppress(Exception):  # it is tried again below
                self.load({name: state})
        yield
        self._warn_of_unsaved_optimizers()
        now, self.problem = self.copy(), None
        self.load({k: x for k, x in states.items() if x and not x.equals(now.get(k))})

    def _warn_of_unsaved_optimizers(self) -> None:
        for name, callback in self._stateless.items():
            if found := own_optimizers(name, callback):
                message = (
                    f"{found[0]} and what it trains are in no checkpoint, so a resume would start "
                    "them afresh. Give the callback state_dict and load_state_dict."
                )
                warnings.warn(message, MappoWarning, stacklevel=2)


def _keeps_state(name: str, callback: Any) -> bool:
    saves, loads = (_overrides(callback, method) for method in ("state_dict", "load_state_dict"))
    if saves != loads:
        message = f"callbacks.{name} needs both state_dict and load_state_dict to be saved."
        warnings.warn(message, MappoWarning, stacklevel=2)
    return saves and loads


def _overrides(callback: Any, method: str) -> bool:
    return any(
        method in vars(x) and x.__module__ != "mappo.callbacks" for x in type(callback).__mro__
    )
