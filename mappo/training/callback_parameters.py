"""The modules and parameters that callbacks own: found, moved, trained and saved for them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mappo.algorithm.optimizer import Optimizer
from mappo.errors import UsageError
from mappo.models.networks import Networks
from mappo.policy import Policy
from mappo.run.plain_state import PlainState, State
from mappo.system.ranks import Ranks
from mappo.training.over_ranks import ModelAgreement

Part = nn.Module | nn.Parameter
_CONTAINERS = (dict, list, tuple)
_FIRST_ITEMS = 16  # a container with no module among these is taken for data


class CallbackParameters:
    """Each is trained, unless it needs no gradient, has its own optimiser or is a `Policy`'s."""

    def __init__(
        self, callbacks: Mapping[str, Any], networks: Networks, optimizer: Optimizer, ranks: Ranks
    ) -> None:
        self._callbacks, self._networks = callbacks, networks
        self._optimizer, self._agreement = optimizer, ModelAgreement(ranks)
        self._waiting: dict[str, dict[str, Any]] = {}  # saved parts that have not been made yet

    def adopt(self) -> None:
        """Take up whatever the callbacks have made or replaced since the last call."""
        parts = self._take_up()
        self._agreement.settle(
            lambda: {f"{k}{name}": x for k in parts for name, x in _tensors(parts[k]).items()}
        )

    def accounted_for(self) -> set[Tensor]:
        """The parameters that the trainer trains, and those of policies, which are to stay."""
        found = list(_attributes(self._callbacks).values())
        found += [x for each in found if isinstance(each, Policy) for x in each.modules.values()]
        teachers = (p for x in found if _is_of_a_policy(x) for p in x.parameters())
        return {*self._networks.parameters(), *self._optimizer.parameters, *teachers}

    def saved_ids(self) -> set[int]:
        """Of the modules and parameters that a checkpoint holds here, or as the networks."""
        networks = self._networks
        return set(
            map(id, (*networks.modules(), *networks.parameters(), *self._find()[0].values()))
        )

    def state_dict(self) -> PlainState:
        parts, state = self._take_up(), dict(self._waiting)
        moments = self._optimizer.moments()
        for name, part in parts.items():
            tensors = _tensors(part)
            state[name] = {
                "tensors": tensors,
                "moments": {key: moments[x] for key, x in tensors.items() if x in moments},
            }
        return PlainState.copy_of(state, "A callback's parameters")

    def load_state_dict(self, state: State, device: torch.device, strict: bool) -> None:
        self._waiting = dict(state.value(device))
        with suppress(*() if strict else (UsageError,)):  # `on_start` may still replace the part
            self._take_up()

    @torch.no_grad()
    def _take_up(self) -> dict[str, Part]:
        (parts, taken), device = self._find(), self._optimizer.device
        saved = {name: self._waiting.pop(name) for name in parts if name in self._waiting}
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                part.to(device)
            else:
                part.data = part.data.to(device)
            if name in saved:
                _load(name, part, saved[name]["tensors"])

        tensors = (x for part in parts.values() for x in _tensors(part).values())
        found = dict.fromkeys(x for x in tensors if isinstance(x, nn.Parameter))
        self._optimizer.follow(x for x in found if x not in taken)
        moments = self._optimizer.moments()
        for name in saved:
            for key, x in _tensors(parts[name]).items():
                for mine, old in zip(
                    moments.get(x, ()), saved[name]["moments"].get(key, ()), strict=False
                ):
                    mine.copy_(old)
        return parts

    def _find(self) -> tuple[dict[str, Part], set[Any]]:
        """The parts to look after, and the parameters that something else trains."""
        if not (found := _attributes(self._callbacks)):
            return {}, set()
        networks = self._networks
        optimizers = [x for x in found.values() if isinstance(x, torch.optim.Optimizer)]
        taken = {p for x in optimizers for group in x.param_groups for p in group["params"]}
        taken |= {*networks.parameters(), *networks.modules()}

        def is_ours(x: Any) -> bool:
            if isinstance(x, nn.Module):
                own = [p for p in x.parameters() if p not in taken]
                return not (x in taken or _is_of_a_policy(x)) and bool(
                    own or not list(x.parameters())
                )
            return isinstance(x, nn.Parameter) and x not in taken

        return {name: x for name, x in found.items() if is_ours(x)}, taken


def _is_of_a_policy(x: Any) -> bool:
    return isinstance(x, nn.Module) and getattr(x, "belongs_to_policy", False)


def own_weights(name: str, callback: object) -> dict[str, Any]:
    """The tensors of each attribute of a callback that holds a module or a parameter."""
    found = dict(_walk(name, getattr(callback, "__dict__", {})))
    return {key: _tensors(x) for key, x in found.items() if isinstance(x, Part)}


def _attributes(callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """These callbacks' modules, parameters, optimisers and policies, by their dotted names."""
    attributes = {f"callbacks.{k}": getattr(x, "__dict__", {}) for k, x in callbacks.items()}
    return dict(x for name, each in attributes.items() for x in _walk(name, each))


def _walk(name: str, x: Any) -> Iterator[tuple[str, Any]]:
    """Attributes, and what lies in their containers. A long list of numbers is not gone through."""
    for key, child in x.items() if isinstance(x, dict) else enumerate(x):
        if _is_wanted(child):
            inner = _walk(f"{name}.{key}", child) if isinstance(child, _CONTAINERS) else None
            yield from inner or [(f"{name}.{key}", child)]


def _is_wanted(x: Any, depth: int = 3) -> bool:
    if isinstance(x, _CONTAINERS) and depth:
        items = x.values() if isinstance(x, dict) else x
        return any(_is_wanted(item, depth - 1) for item in islice(items, _FIRST_ITEMS))
    return isinstance(x, nn.Module | nn.Parameter | torch.optim.Optimizer | Policy)


def _tensors(part: Part) -> dict[str, Tensor]:
    """Those of a lazy layer are left out until its first call has given them a shape."""
    named = {"": part} if isinstance(part, Tensor) else part.state_dict(prefix=".", keep_vars=True)
    return {name: x for name, x in named.items() if isinstance(x, Tensor) and not is_lazy(x)}


def _load(name: str, part: Part, tensors: dict[str, Tensor]) -> None:
    try:
        if isinstance(part, Tensor):
            part.copy_(tensors[""].view_as(part))
        elif tensors:
            part.load_state_dict({key[1:]: x for key, x in tensors.items()})
    except (RuntimeError, KeyError) as error:
        raise UsageError(
            f"{name} does not fit what the checkpoint holds for it. Build it as the run did, or "
            f"give it another name to start it afresh. ({error})"
        ) from None
