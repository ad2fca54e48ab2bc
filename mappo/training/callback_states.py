"""The state that a callback declares with `state_dict` and `load_state_dict`."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from mappo.callbacks import Callback
from mappo.errors import MappoWarning
from mappo.run.plain_state import PlainState, State


class DeclaredState:
    def __init__(self, name: str, callback: Any) -> None:
        self._name, self._callback = name, callback

    def state_dict(self) -> PlainState:
        where = f"callbacks.{self._name}: state_dict()"
        return PlainState.copy_of(self._callback.state_dict(), where)

    def load_state_dict(self, state: State, device: torch.device, strict: bool) -> None:
        """It is not `strict` before `on_start`, which may make what the state goes into."""
        with suppress(Exception):
            if strict and state.plain().equals(self.state_dict()):
                return
        with suppress(*() if strict else (Exception,)):
            self._callback.load_state_dict(state.value(device))


def declares_state(name: str, callback: Any) -> bool:
    saves, loads = (_defines(callback, x, Callback) for x in ("state_dict", "load_state_dict"))
    if saves != loads:
        message = f"callbacks.{name} needs both state_dict and load_state_dict, or neither."
        warnings.warn(message, MappoWarning, stacklevel=2)
    return saves and loads


def declares_all(callback: Any) -> bool:
    """Whether its own two methods say what is saved. Those of a module know only its weights."""
    return all(
        _defines(callback, x, Callback, nn.Module) for x in ("state_dict", "load_state_dict")
    )


def _defines(callback: Any, method: str, *but: type) -> bool:
    return any(method in vars(x) for x in type(callback).__mro__ if x not in but)
