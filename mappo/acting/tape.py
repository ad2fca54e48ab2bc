"""A function of no arguments on a tape. What it reads and what it returns stay in place."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor, UntypedStorage

from mappo.replay.guards import NotReplayable
from mappo.replay.playback import Playback
from mappo.replay.recording import Recording
from mappo.replay.tapes import RECORDING
from mappo.trees import Tree, tree_map


class FixedTape:
    """Making one runs the function, and puts `generator` back where it was."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, function: Callable[[], Tree], generator: torch.Generator) -> None:
        if not RECORDING.acquire(blocking=False):
            raise NotReplayable("another function is being recorded")
        draws = generator.get_state()
        try:
            self._outputs = cloned(function())
            with Recording((), most_calls=inf) as recording:
                tree_map(Tensor.copy_, self._outputs, function())
        finally:
            generator.set_state(draws)
            RECORDING.release()
        recording.finish(None)
        if recording.problem:
            raise NotReplayable(recording.problem)
        self._playback = Playback(recording, UntypedStorage(0))

    def __call__(self) -> Tree:
        """The next call writes over what this one returns."""
        self._playback([])
        return self._outputs


def cloned(tree: Tree) -> Tree:
    return tree_map(torch.clone, tree)
