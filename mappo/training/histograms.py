"""Histograms of an update's actions, values and advantages, for TensorBoard."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mappo.run.tensorboard import Histogram
from mappo.training.loop import Loop
from mappo.trees import tree_items

BUCKETS = 30
MOST_ENTRIES = 16  # of an action's array that get a histogram each; more share one


class Histograms:
    """Reads what the latest update has left behind, outside of any tape or graph."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        for name in loop.networks.trained:
            values = loop.collector.rollout.values[name]
            loop.learner.advantages[name] = torch.zeros_like(values[:-1])

    @torch.no_grad()
    def latest(self) -> dict[str, Histogram]:
        """By tag. A group that had no rows has none."""
        return {tag: found for tag, x in self._samples() if (found := histogram(x))}

    def _samples(self) -> Iterator[tuple[str, Tensor]]:
        rollout = self._loop.collector.rollout
        for name, advantage in self._loop.learner.advantages.items():
            group, codec = rollout.inputs.groups[name], self._loop.networks.players[name].codec
            yield f"values/{name}", rollout.values[name][:-1][group.live]
            yield f"advantages/{name}", advantage[group.acting]
            for path, actions in tree_items(codec.to_space(rollout.decisions[name].action)):
                tag = "/".join(map(str, ("actions", name, *path)))
                entries = actions[group.acting].unsqueeze(-1).flatten(1).unbind(1)
                if 1 < len(entries) <= MOST_ENTRIES:
                    yield from ((f"{tag}/{i}", entry) for i, entry in enumerate(entries))
                else:
                    yield tag, actions[group.acting]


def histogram(samples: Tensor) -> Histogram | None:
    """Whole numbers get buckets of equally many, so that no action looks rarer than it is."""
    numbers = samples.cpu().double().numpy().ravel()
    numbers = numbers[np.isfinite(numbers)]
    if not numbers.size:
        return None
    low, high = numbers.min(), numbers.max()
    if samples.is_floating_point() and low < high:
        edges = np.linspace(low, high, BUCKETS + 1)
    else:
        width = (high - low) // BUCKETS + 1
        edges = low - 0.5 + width * np.arange((high - low) // width + 2)
    return Histogram(edges.tolist(), np.histogram(numbers, edges)[0].tolist())
