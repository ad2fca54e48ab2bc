"""What a recording depends on, so that a change to any of it takes effect.

A replay skips all Python. So before each rollout and each update, every layer, setting, tensor and
method that the Python could read is listed, and the list is compared with the one before.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import chain
from types import ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from pydantic import BaseModel
from torch import Tensor, nn

from mappo.algorithm.execution import Replay
from mappo.models.changes import STOCK_LAYERS, has_hooks
from mappo.models.inputs import ActorSpec, CriticSpec
from mappo.models.networks import Networks
from mappo.models.players import GroupPolicy, Player
from mappo.models.replayable import AS_DECLARED, is_replayable, note_members
from mappo.spaces import Leaf
from mappo.spec import BatchedEnv, EnvSpec, GroupSpec, Outcome, Slots, TimeStep, View
from mappo.system.ranks import Ranks

_VALUES = (
    *(NoneType, slice, int, float, str, np.generic, torch.device, torch.dtype, torch.Generator),
    *(Leaf, GroupSpec, EnvSpec, ActorSpec, CriticSpec, Ranks, Replay, Space, BaseModel),
)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}


class NotReplayable(Exception):
    """The function must run as written. The message says why."""


def dependencies(
    method: Callable[..., Any],
    parts: Sequence[object],
    own_code: bool,
    skipped: Collection[tuple[int, str]] = (),
    promised: object = None,
) -> list[Any]:
    """A list that stays equal for as long as `method`, which runs `parts`, does the same work.

    `own_code` allows the user's classes and functions. `skipped` names attributes to leave out.
    `promised` is a user's task that declares that it can be replayed, and is not looked into.
    """
    if torch.is_anomaly_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise NotReplayable("anomaly detection or autocast is on")
    owner = getattr(method, "__self__", None)
    if not (is_replayable(getattr(method, "__func__", method)) or (own_code and owner is not None)):
        raise NotReplayable("a method is overridden")
    found, seen = list[Any]([_SOURCE.members()]), {id(promised)}
    waiting: list[Any] = [*parts, owner]
    while waiting:
        x = waiting.pop()
        if (kind := _kind(x.__class__)) == "value":
            found.append(x)
        elif kind == "container":
            found.append(len(x))
            waiting += x.values() if isinstance(x, dict) else x
        elif kind == "record":
            waiting += vars(x).values()
        elif kind == "tensor":
            if x._backward_hooks or x._post_accumulate_grad_hooks:
                raise NotReplayable("a weight has a hook")
            found += (x.data_ptr(), x.shape, x.stride(), x.requires_grad)
        elif id(x) in seen:  # one layer may stand in several places
            found.append(id(x))
        else:
            seen.add(id(x))
            found += (id(x), type(x), x if callable(x) else None)  # a function is kept alive
            attributes = _attributes(x, own_code, skipped)
            if isinstance(x, Networks) and x not in parts:  # each of its models is replayed apart
                del attributes["_modules"]
            waiting += attributes.values()
    return found


def is_all_ours(env: BatchedEnv) -> bool:
    """Whether a step of this environment runs none of the user's code."""
    try:
        dependencies(env.step, [env], own_code=False)
    except NotReplayable:
        return False
    return True


@cache
def _kind(cls: Any) -> str:
    kinds: dict[str, Any] = {
        "value": _VALUES,
        "container": (dict, list, tuple, set),
        "record": (Slots, View, Outcome, TimeStep),
        "tensor": Tensor,
    }
    return next((kind for kind, bases in kinds.items() if issubclass(cls, bases)), "object")


def _attributes(x: Any, own_code: bool, skipped: Collection[tuple[int, str]]) -> dict[str, Any]:
    """An object's attributes. Of the user's objects, only modules are looked into."""
    cls, is_module, methods = type(x), isinstance(x, nn.Module), []
    if is_module and has_hooks(x):
        raise NotReplayable(f"a {cls.__name__} has a hook")
    if not (cls in STOCK_LAYERS or is_replayable(cls)):
        if isinstance(x, Player) and not isinstance(x, GroupPolicy):
            raise NotReplayable("it is a script or another run's policy")
        if not is_module and (hasattr(x, "step") or any(map(is_replayable, cls.__mro__))):
            raise NotReplayable(f"{cls.__name__} takes the place of an environment or a learner")
        if not own_code:
            name = getattr(x, "__qualname__", cls.__name__)
            raise NotReplayable(f"{name} is not built in; replay=all replays it too")
        if not is_module:
            return {}
        own = (base for base in cls.__mro__ if base not in nn.Module.__mro__)
        methods = [y for base in own for y in vars(base).values() if hasattr(y, "__get__")]
    kept = (k for k in vars(x) if k not in _BOOKKEEPING and (id(x), k) not in skipped)
    return {k: vars(x)[k] for k in kept} | {"methods": methods}


class _Source:
    """The functions and constants of the declared classes, their modules, and the stock layers."""

    def __init__(self) -> None:
        self._live: list[Iterable[Any]] = []
        self._seen: list[Any] = []

    def members(self) -> list[Any]:
        """Refuses if the user has put a function of their own in the place of one."""
        if len(self._live) != len(AS_DECLARED):
            self._live = [vars(owner).values() for owner in AS_DECLARED]
        seen = list(chain.from_iterable(self._live))
        if seen != self._seen:
            # A module defines more after its last declaration.
            note_members(*(x for x in AS_DECLARED if isinstance(x, ModuleType)))
            named = [(o, k, x) for o in AS_DECLARED for k, x in vars(o).items()]
            self._kept = [x for _, k, x in named if _is_code(x) or not k.startswith("__")]
            self._replaced = [
                f"{owner.__name__}.{name}"
                for owner, name, x in named
                if _is_code(x) and x is not AS_DECLARED[owner].get(name)
            ]
            self._seen = seen
        if self._replaced:
            raise NotReplayable(f"{self._replaced[0]} is replaced")
        return self._kept


def _is_code(x: Any) -> bool:
    return callable(x) or isinstance(x, property | classmethod)


_SOURCE = _Source()
