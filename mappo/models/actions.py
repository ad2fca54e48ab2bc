"""Between sampled actions and the action space's own values."""

from itertools import groupby

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from mappo.models.distribution import Action, Noise
from mappo.models.features import joined
from mappo.models.replayable import replayable
from mappo.spaces import Leaf, Simplex, choices, leaves, nest
from mappo.trees import Tree, tree_get

SHARPNESS = 2.0  # of a Simplex's softmax; a new policy's shares are then spread about evenly


@replayable
class ActionCodec(nn.Module):
    """The layout of an actor's outputs: every discrete part's logits, then every Box's means."""

    starts: Tensor
    offsets: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        self.leaves = leaves(space)
        self._dtypes = {leaf.path: leaf.dtype for leaf in self.leaves}
        self._discrete = [leaf for leaf in self.leaves if not isinstance(leaf.space, Box)]
        self._boxes = [leaf for leaf in self.leaves if isinstance(leaf.space, Box)]
        self.bounds = nn.ModuleList(
            Shares() if isinstance(x.space, Simplex) else Bounds(x) for x in self._boxes
        )
        sizes = choices(space)
        self.runs = [(len(list(run)), size) for size, run in groupby(sizes)]
        self.logits = sum(sizes)
        self.means = sum(leaf.size for leaf in self._boxes)
        self.width = self.logits + self.means
        starts = torch.tensor([s for leaf in self._discrete for s in leaf.starts], dtype=torch.long)
        edges = torch.tensor([0, *sizes]).cumsum(0)
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("offsets", edges[:-1] - starts, persistent=False)

    def noise(self, axes: tuple[int, ...], generator: torch.Generator | None) -> Noise:
        """The random numbers behind one action for each row of `axes`."""
        runs, means = [(*run, *axes) for run in self.runs], (*axes, self.means)
        like = self.starts.new_empty(0, dtype=torch.float32)
        return Noise.draw(runs, means if self.means else None, like, generator)

    def to_space(self, action: Action) -> Tree:
        """A copy for the environment, inside the space."""
        values = {}
        if action.discrete is not None:
            values.update(_split(action.discrete + self.starts, self._discrete))
        if action.continuous is not None:
            parts = _split(action.continuous, self._boxes)
            for (path, part), bounds in zip(parts.items(), self.bounds, strict=True):
                values[path] = bounds(part)
        return nest(self.space, [values[path].to(dtype) for path, dtype in self._dtypes.items()])

    def from_space(self, tree: Tree, acting: Tensor) -> Action:
        """The inverse of `to_space`, with zeros where not acting."""
        flat = [tree_get(tree, x.path).reshape(*acting.shape, x.size) for x in self._discrete]
        discrete = joined([x.long() for x in flat]) - self.starts if flat else None
        return Action(
            None if discrete is None else discrete.where(acting[..., None], 0),
            self.encode(tree, acting)[..., self.logits :] if self.means else None,
        )

    def encode(self, tree: Tree, acting: Tensor) -> Tensor:
        """An action as a network's input, laid out as the outputs are. Zeros where not acting."""

        def flat(leaf: Leaf, value: Tensor) -> Tensor:
            return value.reshape(*acting.shape, leaf.size)

        parts = []
        if self.logits:
            chosen = joined([flat(x, tree_get(tree, x.path)).long() for x in self._discrete])
            blank = torch.zeros(*acting.shape, self.logits, device=acting.device)
            parts.append(blank.scatter_(-1, chosen + self.offsets, 1.0))
        for leaf, bounds in zip(self._boxes, self.bounds, strict=True):
            assert isinstance(bounds, Bounds | Shares)
            parts.append(flat(leaf, bounds.to_units(tree_get(tree, leaf.path))).to(acting.device))
        return torch.where(acting[..., None], joined(parts), 0.0)


@replayable
class Bounds(nn.Module):
    """Maps -1 and 1 to a Box's finite bounds. An unbounded entry keeps its own units."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.whole = not leaf.dtype.is_floating_point
        low, high = (np.asarray(bound, np.float64) for bound in (leaf.space.low, leaf.space.high))
        # Gymnasium also writes "no bound" as the largest number of the dtype.
        huge = 2.0**31 - 1 if self.whole else 1e30
        below = leaf.space.bounded_below & (low > -huge)
        above = leaf.space.bounded_above & (high < huge)
        a, b = np.where(below, low, 0), np.where(above, high, 0)
        centre = np.select([below & above, below, above], [(a + b) / 2, a + 1, b - 1], 0)
        # Half a step more on each side gives the end values of an integer Box their fair share.
        radius = np.where(below & above & (b > a), (b - a) / 2 + 0.5 * self.whole, 1)
        if self.whole:
            low, high = low.clip(-(2**53), 2**53), high.clip(-(2**53), 2**53)
        dtype = torch.float32 if leaf.dtype in (torch.float16, torch.float32) else torch.float64
        for name, value in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, torch.tensor(value, dtype=dtype), persistent=False)

    def forward(self, units: Tensor) -> Tensor:
        units = units.to(self.radius.device)  # the CPU, if the policy's device has no float64
        value = self.centre + self.radius * units.to(self.radius.dtype)
        return (value.round() if self.whole else value).clamp(self.low, self.high)

    def to_units(self, value: Tensor) -> Tensor:
        return ((value.to(self.centre.dtype) - self.centre) / self.radius).float()


@replayable
class Shares(nn.Module):
    """Maps any numbers to those of a Simplex, by a softmax over the last axis."""

    def forward(self, units: Tensor) -> Tensor:
        return (SHARPNESS * units).softmax(-1)

    def to_units(self, value: Tensor) -> Tensor:
        logarithms = value.float().clamp(min=1e-4).log()
        return (logarithms - logarithms.mean(-1, keepdim=True)) / SHARPNESS


def _split(flat: Tensor, parts: list[Leaf]) -> dict[object, Tensor]:
    pieces = flat.split([leaf.size for leaf in parts], -1) if len(parts) > 1 else [flat]
    return {
        leaf.path: piece.reshape((*flat.shape[:-1], *leaf.shape))
        for leaf, piece in zip(parts, pieces, strict=True)
    }
