"""Between sampled actions and the action space's own values."""

from itertools import groupby
from math import inf

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from mappo.models.bounds import ActionRange, Bounds, Shares
from mappo.models.distribution import Action, Noise
from mappo.models.features import joined
from mappo.models.replayable import replayable
from mappo.spaces import Leaf, Simplex, choices, leaves, nest
from mappo.trees import Tree, tree_get


@replayable
class ActionCodec(nn.Module):
    """The layout of an actor's outputs: every discrete part's logits, then every Box's means."""

    starts: Tensor
    offsets: Tensor

    def __init__(self, space: Space, action_range: ActionRange = None) -> None:
        super().__init__()
        self.space = space
        self.leaves = leaves(space, "action")
        self._dtypes = {leaf.path: leaf.dtype for leaf in self.leaves}
        self._discrete = [leaf for leaf in self.leaves if not isinstance(leaf.space, Box)]
        self._boxes = [leaf for leaf in self.leaves if isinstance(leaf.space, Box)]
        self.bounds = nn.ModuleList(
            Shares() if isinstance(x.space, Simplex) else Bounds(x, action_range)
            for x in self._boxes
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

    @property
    def boxes(self) -> list[tuple[Leaf, Bounds]]:
        """Each `Box` but a `Simplex`."""
        pairs = zip(self._boxes, self.bounds, strict=True)
        return [(leaf, bounds) for leaf, bounds in pairs if isinstance(bounds, Bounds)]

    def limits(self) -> Tensor:
        """`[2, means]`: the lowest and the highest numbers that reach the environment unclipped."""
        parts = []
        for leaf, bounds in zip(self._boxes, self.bounds, strict=True):
            if isinstance(bounds, Bounds):
                parts.append(bounds.limits().reshape(2, leaf.size))
            else:
                endless = self.starts.new_full((leaf.size,), inf, dtype=torch.float32)
                parts.append(torch.stack([-endless, endless]))
        return joined(parts)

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


def _split(flat: Tensor, parts: list[Leaf]) -> dict[object, Tensor]:
    pieces = flat.split([leaf.size for leaf in parts], -1) if len(parts) > 1 else [flat]
    return {
        leaf.path: piece.reshape((*flat.shape[:-1], *leaf.shape))
        for leaf, piece in zip(parts, pieces, strict=True)
    }
