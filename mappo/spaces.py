"""Gymnasium spaces as trees of tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from mappo.errors import UsageError
from mappo.trees import Path, Tree, path_name, tree_get

# Torch can store these types but has few operations on them.
_WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class Leaf:
    """One Box, Discrete, MultiDiscrete or MultiBinary inside a nested space."""

    path: Path
    space: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(side) for side in self.space.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        name = np.dtype(self.space.dtype).name
        return getattr(torch, _WIDENED.get(name, name))

    @property
    def one_hot(self) -> bool:
        return isinstance(self.space, Discrete | MultiDiscrete)

    @property
    def choices(self) -> list[int]:
        """How many values each entry can take. Empty for a Box."""
        if isinstance(self.space, Discrete):
            return [int(self.space.n)]
        if isinstance(self.space, MultiDiscrete):
            return self.space.nvec.ravel().tolist()
        return [2] * self.size if isinstance(self.space, MultiBinary) else []

    @property
    def starts(self) -> list[int]:
        """The lowest value of each entry. Empty for a Box."""
        return np.ravel(self.space.start).tolist() if self.one_hot else [0] * len(self.choices)

    @property
    def flat_width(self) -> int:
        return sum(self.choices) if self.one_hot else self.size


def leaves(space: Space, name: str = "the space", path: Path = ()) -> list[Leaf]:
    """The leaves in the space's own order. Refuses a space with no fixed size."""
    if isinstance(space, Dict | Tuple):
        children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        return [leaf for key, child in children for leaf in leaves(child, name, (*path, key))]
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return [Leaf(path, space)]
    kind = type(space)
    if isinstance(space, Space) and kind.__name__ in {"Sequence", "Graph", "Text", "OneOf"}:
        raise UsageError(
            f"{path_name(name, path)} is a {kind.__name__} space, which has no fixed size. Pad it "
            "to a Box of the largest size, with a MultiBinary beside it to mark the real entries."
        )
    raise UsageError(
        f"{path_name(name, path)} is a {kind.__module__}.{kind.__name__}. Use Gymnasium's Box, "
        "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
    )


def nest(space: Space, values: Iterable[Any]) -> Tree:
    """Put one value per leaf, given in the space's order, into the space's nesting."""
    remaining: Iterator[Any] = iter(values)

    def build(node: Space) -> Tree:
        if isinstance(node, Dict):
            return {key: build(child) for key, child in node.spaces.items()}
        if isinstance(node, Tuple):
            return tuple(build(child) for child in node.spaces)
        return next(remaining)

    return build(space)


def zeros(space: Space, axes: tuple[int, ...], device: torch.device | str = "cpu") -> Tree:
    """A tree of zeros with `axes` in front of each leaf's own shape."""
    parts = [torch.zeros(axes + x.shape, dtype=x.dtype, device=device) for x in leaves(space)]
    return nest(space, parts)


def choices(action_space: Space) -> list[int]:
    """The size of each discrete part of an action. An action mask is these parts end to end."""
    return [n for leaf in leaves(action_space) for n in leaf.choices]


def flat_width(space: Space) -> int:
    return sum(leaf.flat_width for leaf in leaves(space))


def nbytes(space: Space) -> int:
    """The memory that one value of the space takes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves(space))


def flatten(space: Space, tree: Tree) -> Tensor:
    """`gymnasium.spaces.flatten` for tensors: `[..., width]` in float32, with any leading axes."""
    parts = []
    for leaf in leaves(space):
        value = torch.as_tensor(tree_get(tree, leaf.path))
        value = value.reshape(*value.shape[: value.ndim - len(leaf.shape)], leaf.size)
        if not leaf.one_hot:
            parts.append(value.float())
            continue
        for entry, (n, start) in enumerate(zip(leaf.choices, leaf.starts, strict=True)):
            options = torch.arange(start, start + n, device=value.device)
            parts.append((value[..., entry, None] == options).float())
    return torch.cat(parts, -1)
