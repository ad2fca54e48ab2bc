"""Noticing weights that a callback's loss depends on, but that nothing trains."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mappo.algorithm.loss_inputs import ActorPass, CriticPass
from mappo.models.networks import Networks


@dataclass(frozen=True)
class _Weight:
    loss: str  # the name of the method that reached it
    tensor: "weakref.ref[Tensor]"  # a leaf that the loss made for itself is soon gone
    before: Tensor | None = None


class UntrainedWeights:
    """Looks into the first result of each loss, and then follows its weights for one update."""

    def __init__(self, networks: Networks, accounted_for: Callable[[], set[Tensor]]) -> None:
        self._networks, self._accounted_for = networks, accounted_for
        self._weights: list[_Weight] = []
        self._notes: list[str] = []
        self._constants: dict[str, Tensor] = {}  # losses with no gradient, read after the update

    def watched(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        name, groups = getattr(hook, "__qualname__", "A loss"), set[str]()

        @wraps(hook)
        def loss(batch: ActorPass | CriticPass) -> Any:
            found = hook(batch)
            traced = torch.compiler.is_compiling()
            if not traced and isinstance(found, Tensor) and batch.group not in groups:
                groups.add(batch.group)
                self._look_into(name, batch, found)
            return found

        return loss

    def after_update(self) -> list[str]:
        """Returns what the user should be told."""
        known = self._accounted_for() if self._weights else set()
        waiting, still = [], dict[str, list[int]]()
        for weight in self._weights:
            if (x := weight.tensor()) is None or x in known:
                continue
            if weight.before is None:
                waiting.append(_Weight(weight.loss, weight.tensor, x.detach().clone()))
            elif torch.equal(x.to(weight.before.device), weight.before):
                still.setdefault(weight.loss, list(x.shape))
        notes = self._notes + [
            f"{loss} has no gradient, so nothing learns from it. Compute it from batch.log_prob, "
            "batch.distribution, batch.hidden or batch.value, with no detach() or no_grad() on "
            "the way. To change rewards, use on_rollout."
            for loss, value in self._constants.items()
            if value.any()  # a term that is switched off may be a plain 0
        ]
        self._notes, self._constants, self._weights = [], {}, waiting
        return notes + [
            f"{loss} depends on weights that nothing trains, such as one of shape {shape}. To have "
            "them trained, keep them as a module or an nn.Parameter in an attribute of that "
            "callback. An optimiser of your own gets no gradient from this loss, so it needs its "
            "own backward pass. If they are meant to stay, call requires_grad_(False) on them."
            for loss, shape in still.items()
        ]

    def _look_into(self, name: str, batch: ActorPass | CriticPass, loss: Tensor) -> None:
        networks, for_actor = self._networks, isinstance(batch, ActorPass)
        trained = [networks.players[batch.group]] if for_actor else networks.critics
        others = set(networks.parameters()).difference(*(x.parameters() for x in trained))
        if not loss.requires_grad and all(p.requires_grad for x in trained for p in x.parameters()):
            self._constants[name] = loss
        if (leaves := set(_leaves(loss))) and leaves <= others:
            network = f"the actor of group {batch.group!r}" if for_actor else "the critic"
            self._notes.append(
                f"{name} has no effect: it was called for {network}, and depends only on other "
                "networks. Return an actor's terms from actor_loss, for its own batch.group, and "
                "the critic's from critic_loss."
            )
        self._weights += [_Weight(name, weakref.ref(x)) for x in leaves]


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors to which `loss.backward()` would give a gradient."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
