"""A bounded pool of the actors' earlier weights, each with its observation statistics."""

import numpy as np
import torch
from torch import nn

EMPTY = -1


class Snapshots:
    def __init__(self, actors: dict[str, nn.Module], size: int) -> None:
        self.steps = np.full(size, EMPTY)  # at which each was taken
        self.weights = {
            group: {name: x.new_zeros(size, *x.shape) for name, x in actor.state_dict().items()}
            for group, actor in actors.items()
        }

    @torch.no_grad()
    def add(self, actors: dict[str, nn.Module], steps: int) -> int:
        """Returns the new snapshot's place."""
        place = free_place(self.steps, steps)
        self.steps[place] = steps
        for group, actor in actors.items():
            for name, x in actor.state_dict().items():
                self.weights[group][name][place] = x
        return place

    @torch.no_grad()
    def load(self, place: int, actors: dict[str, nn.Module]) -> None:
        for group, actor in actors.items():
            for name, x in actor.state_dict().items():
                x.copy_(self.weights[group][name][place])


def free_place(taken: np.ndarray, now: int) -> int:
    """An empty place, or else that of the snapshot that leaves the smallest gap for its age.

    The pool then reaches back to the run's start, and is densest near its present.
    """
    order = np.argsort(taken)
    if taken[order[0]] == EMPTY or len(taken) == 1:
        return int(np.argmin(taken))
    steps = np.append(taken[order], now)
    gaps = (steps[2:] - steps[:-2]) / (now - steps[:-2])
    return int(order[1 + np.argmin(gaps)])
