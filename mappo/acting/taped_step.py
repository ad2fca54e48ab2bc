"""A step of the same agents, replayed. It is the fast path of `Policy.act`.

A few rows spend far longer in Python than in torch's kernels. A tape makes the same kernel calls
without the Python, so it gives the same bits and draws the same numbers.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from mappo.acting.own_actor import AroundActor, layout
from mappo.acting.tape import FixedTape, cloned
from mappo.acting.watch import Watch
from mappo.models.players import ActorState
from mappo.models.slot_mapping import SlotMapping
from mappo.replay.guards import NotReplayable, dependencies
from mappo.trees import Tree, tree_map

RECORD_AFTER = 50  # plain calls, which together take about as long as recording
RETRY_AFTER = 1000  # where there could be no tape, since a hook may be taken off again
MOST_BYTES = 1 << 18  # of inputs; with more, the network takes nearly all the time

# From an actor, its inputs and its state, to each leaf of the actions and the next state.
Step = Callable[[SlotMapping, Sequence[Tensor], ActorState], tuple[tuple[Tensor, ...], ActorState]]
Result = tuple[list[np.ndarray], ActorState]


class TapedStep:
    """One `Step`, whose inputs always have the same shapes. It draws only from `generator`."""

    def __init__(
        self, step: Step, mapping: Callable[[], SlotMapping], generator: torch.Generator | None
    ) -> None:
        self._step, self._mapping, self._generator = step, mapping, generator or torch.Generator()
        self._recorded: _Recorded | None = None
        self._wait = RECORD_AFTER
        self._in_use = Lock()

    def play(self, arrays: Sequence[np.ndarray], state: ActorState) -> Result | None:
        """The step's result, or None if the step must run as it is written."""
        if torch.is_autocast_enabled("cpu") or not self._in_use.acquire(False):
            return None
        try:
            if self._recorded and not self._recorded.watch.unchanged():
                self._recorded, self._wait = None, RECORD_AFTER
            if not self._recorded:
                self._record_when_due(arrays, state)
            return self._recorded.play(arrays, state) if self._recorded else None
        finally:
            self._in_use.release()

    def _record_when_due(self, arrays: Sequence[np.ndarray], state: ActorState) -> None:
        self._wait -= 1
        if self._wait < 0 and sum(x.nbytes for x in arrays) <= MOST_BYTES:
            self._wait = RETRY_AFTER
            with suppress(Exception):  # the plain step reports whatever is its own fault
                mapping = self._mapping()
                self._recorded = _Recorded(self._step, mapping, self._generator, arrays, state)


class _Recorded:
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        step: Step,
        mapping: SlotMapping,
        generator: torch.Generator,
        arrays: Sequence[np.ndarray],
        state: ActorState,
    ) -> None:
        inputs, model = [torch.from_numpy(x).clone() for x in arrays], mapping.policy
        self._inputs = [x.numpy() for x in inputs]
        self._state = state = cloned(state)
        self._layout = layout(state)
        self._actions: tuple[Tensor, ...] = ()
        self._replay: Callable[[], Tree]
        try:
            dependencies(model.play, [model], own_code=False)
        except NotReplayable:
            self._replay = around = AroundActor(
                lambda x: step(x, inputs, state), mapping, generator
            )
            self.watch, self._is_whole = Watch(around.taped_modules), False
        else:
            self._replay = FixedTape(lambda: step(mapping, inputs, state), generator)
            self.watch, self._is_whole = Watch(list(model.modules())), True

    def play(self, arrays: Sequence[np.ndarray], state: ActorState) -> Result | None:
        if not self._is_whole and layout(state) != self._layout:  # the user's memory may grow
            return None
        for index, array in enumerate(arrays):
            self._inputs[index][...] = array
        if self._layout:
            tree_map(Tensor.copy_, self._state, state)
        actions, after = self._replay()
        if self._layout or not self._is_whole:
            state = cloned(after)
        if actions is not self._actions:  # a tape always returns the same tensors
            self._actions, self._arrays = actions, [x.numpy() for x in actions]
        return [x.copy() for x in self._arrays], state
