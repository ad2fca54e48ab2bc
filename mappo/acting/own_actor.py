"""A step whose actor must run as it is written, between two tapes that do all the rest."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from mappo.acting.tape import FixedTape, cloned
from mappo.models.inputs import Inputs
from mappo.models.players import call_model, chooses_parts
from mappo.models.replayable import replayable
from mappo.models.slot_mapping import SlotMapping
from mappo.replay.guards import NotReplayable, dependencies
from mappo.trees import Tree, tree_items, tree_map


class _ActorReached(BaseException):
    """Ends a step at the actor's call, and holds that call's arguments."""


@replayable
class _StandIn(nn.Module):
    """In the actor's place, it returns `result`. With none yet, it ends the step."""

    result: Tree = None

    def forward(self, inputs: Inputs, memory: Tree) -> Tree:
        if self.result is None:
            raise _ActorReached(inputs, memory)
        return self.result


class AroundActor:
    """Both tapes record the whole step, and keep only the kernel calls that their outputs need."""

    def __init__(
        self, step: Callable[[SlotMapping], Tree], mapping: SlotMapping, generator: torch.Generator
    ) -> None:
        model = mapping.policy
        if chooses_parts(model.actor):
            raise NotReplayable("the actor takes part in choosing")
        self._step, self._actor, self._generator = step, model.actor, generator
        self._mapping, self._stand_in, twin = copy(mapping), _StandIn(), copy(model)
        self._mapping.policy, twin._modules = twin, model._modules | {"actor": self._stand_in}
        dependencies(twin.play, [twin], own_code=False)
        self.taped_modules = [
            model,
            *(x for x in twin.modules() if x not in (twin, self._stand_in)),
        ]
        self._before = FixedTape(self._until_actor, generator)
        self._after: FixedTape | None = None
        self._result: Tree = None  # the place from which `_after` reads the actor's
        self._layout: list[Any] = []

    @torch.no_grad()
    def __call__(self) -> Tree:
        result = call_model(self._actor, *cloned(self._before()))  # which the actor may keep
        if self._result is None:
            self._record_after(result)
        if self._after and layout(result) == self._layout:
            tree_map(Tensor.copy_, self._result, result)
            return self._after()
        self._stand_in.result = result
        return self._step(self._mapping)

    def _until_actor(self) -> Tree:
        try:
            self._step(self._mapping)
        except _ActorReached as reached:
            return reached.args
        raise NotReplayable("the actor is not called")

    def _record_after(self, result: Tree) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._stand_in.result = self._result = cloned(result)
        self._layout = layout(result)
        with suppress(Exception):  # the plain step reports whatever is its own fault
            self._after = FixedTape(lambda: self._step(self._mapping), self._generator)


def layout(tree: Tree) -> list[Any]:
    return [(path, x.shape, x.dtype) for path, x in tree_items(tree)]
