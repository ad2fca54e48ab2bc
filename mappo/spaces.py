"""Gymnasium spaces as trees of tensors. Workers use this module, so it imports torch late."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from mappo.errors import UsageError
from mappo.trees import Path, Tree, path_name, tree_get

if TYPE_CHECKING:
    import torch

# Torch can store these types but has few operations on them.
_WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class Leaf:
    """One Box, Discrete, MultiDiscrete or MultiBinary inside a nested space."""

    name: str  # as a user would index it
    path: Path
    space: Any
    shape: tuple[int, ...]
    array_dtype: np.dtype  # in which its values are stored

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.array_dtype.name)

    @property
    def one_hot(self) -> bool:
        return isinstance(self.space, Discrete | MultiDiscrete)

    @property
    def choices(self) -> list[int]:
        """How many values each entry can take. Empty for a Box."""
        return choices(self.space)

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
        return [x for key, child in children(space) for x in leaves(child, name, (*path, key))]
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        dtype, shape = np.dtype(space.dtype).name, tuple(map(int, space.shape or ()))
        stored = np.dtype(_WIDENED.get(dtype, dtype))
        return [Leaf(path_name(name, path), path, space, shape, stored)]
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


def children(space: Dict | Tuple) -> list[tuple[Any, Space]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def nest(space: Space, values: Iterable[Any]) -> Tree:
    """Put one value per leaf, given in the space's order, into the space's nesting."""
    remaining = iter(values)
    if isinstance(space, Dict):
        return {key: nest(child, remaining) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(nest(child, remaining) for child in space.spaces)
    return next(remaining)


def choices(space: Space) -> list[int]:
    """The size of each discrete part of an action. An action mask is these parts end to end."""
    if isinstance(space, Dict | Tuple):
        return [size for _, child in children(space) for size in choices(child)]
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(prod(space.shape)) if isinstance(space, MultiBinary) else []


def flat_width(space: Space) -> int:
    return sum(leaf.flat_width for leaf in leaves(space))


def nbytes(space: Space) -> int:
    """The memory that one value of the space takes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves(space))


def flatten(space: Space, tree: Tree) -> "torch.Tensor":
    """`gymnasium.spaces.flatten` for tensors: `[..., width]` in float32, with any leading axes."""
    import torch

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
