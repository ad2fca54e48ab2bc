"""Rollout storage: allocated once, on the training device, as `[T, B, A, ...]`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mappo.models.inputs import CriticInputs
from mappo.models.players import Decisions
from mappo.spec import Outcome
from mappo.trees import Tree, tree_items, tree_map


@dataclass(frozen=True)
class Rollout:
    """`T` steps of `B` environments. The next collection overwrites it."""

    inputs: CriticInputs  # what everyone saw; `inputs.groups[name]` went to that group's actor
    decisions: dict[str, Decisions]
    outcomes: dict[str, Outcome]
    done: Tensor  # [T, B] the episode ended with this step
    values: dict[str, Tensor]  # [T + 1, B, A] in the units of the return
    final_values: dict[str, Tensor]  # [T, B, A] of the view before the reset, where truncated
    actor_memory: dict[str, Tree]  # [chunks, B, A, ...] at each chunk's first step
    critic_memory: Tree  # [chunks, B, ...]
    chunk: int  # steps per chunk; 1 if no model has a memory


def allocate(example: Any, length: int) -> Any:
    """Zeros like `example`, with a new first axis."""
    return tree_map(lambda x: x.new_zeros(length, *x.shape), example)


class Entries:
    """The entries of a rollout's dicts. Writers, tapes and graphs all hold on to their tensors."""

    def __init__(self, rollout: Rollout) -> None:
        self._entries = list(_entries(rollout))

    @torch.no_grad()
    def put_back(self) -> None:
        """Copy each entry that a callback has replaced into the storage that it stood for."""
        replaced = [
            (holder, key, stored, tree_map(torch.clone, holder[key]))
            for holder, key, stored in self._entries
            if holder[key] is not stored
        ]
        for holder, key, stored, _ in replaced:
            holder[key] = stored
        for _, _, stored, new in replaced:
            tree_map(Tensor.copy_, stored, new)


def _entries(tree: Any) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
    if hasattr(tree, "__dataclass_fields__"):  # frozen, so it has no entries of its own
        tree = tuple(vars(tree).values())
    if isinstance(tree, dict):
        for key, child in tree.items():
            yield tree, key, child
            yield from _entries(child)
    elif isinstance(tree, tuple):
        for child in tree:
            yield from _entries(child)


class StepWriter:
    """Copies one step's tree of tensors into the storage, in a single call to torch."""

    def __init__(self, storage: Any, keep_time_axis: bool) -> None:
        self._layout = tree_map(lambda _: 0, storage)
        columns = [x.split(1) if keep_time_axis else x.unbind() for _, x in tree_items(storage)]
        self._rows = list(zip(*columns, strict=True))

    def __call__(self, t: int, step: Any) -> None:
        sources: list[Tensor] = []
        _in_order(self._layout, step, sources)
        torch._foreach_copy_(self._rows[t], sources)


def _in_order(layout: Any, tree: Any, found: list[Tensor]) -> None:
    """The leaves of `tree` that the layout has, in the layout's order."""
    if layout.__class__ is int:
        found.append(tree)
    elif isinstance(layout, dict):
        for key, child in layout.items():
            _in_order(child, tree[key], found)
    elif isinstance(layout, tuple):
        for child, part in zip(layout, tree, strict=True):
            _in_order(child, part, found)
    elif layout is not None:
        _in_order(vars(layout), vars(tree), found)
