"""Rollout storage: allocated once, on the training device, as `[T, B, A, ...]`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mappo.algorithm.extras import Extras
from mappo.models.inputs import CriticInputs
from mappo.models.players import Decisions
from mappo.models.replayable import replayable
from mappo.spec import Outcome
from mappo.trees import Tree, tree_items, tree_map


@replayable
@dataclass(frozen=True)
class Rollout:
    """`T` steps of `B` environments, as `on_rollout` gets them. Its dicts go by group.

    The next collection overwrites it, so clone what you keep.
    """

    inputs: CriticInputs
    """What everyone saw. `inputs.groups[GROUP]` went to that group's actor, and has its masks."""
    decisions: dict[str, Decisions]
    """Each trained group's `action` as it was sampled, and its `log_prob`."""
    outcomes: dict[str, Outcome]
    """`reward`, `terminated`, `truncated` and `waits`, `[T, B, A]` each."""
    done: Tensor
    """`[T, B]`: the episode ended with this step."""
    values: dict[str, Tensor]
    """`[T + 1, B, A]`: the critic's values, in the units of the return."""
    final_values: dict[str, Tensor]
    """`[T, B, A]`: the values from before the reset. They are valid only where truncated."""
    actor_memory: dict[str, Tree]
    """`[chunks, B, A, ...]`: each actor's recurrent state at the first step of each chunk."""
    critic_memory: Tree
    """`[chunks, B, ...]`: the same for the critic."""
    chunk: int
    """The steps per chunk, which is 1 if no model has a memory."""
    extras: Extras
    """`[T, B, A, ...]` by group and name: the signals, and what callbacks have added."""


def allocate(example: Any, length: int) -> Any:
    """Zeros like `example`, with a new first axis."""
    return tree_map(lambda x: x.new_zeros(length, *x.shape), example)


def store(storage: Tree, index: int | slice, value: Tree) -> None:
    """`storage[index] = value` for each tensor of the storage."""
    new = dict(tree_items(value))
    pairs = [(x[index], new[path]) for path, x in tree_items(storage)]
    copy_all([(x, y if y.shape == x.shape else y.view_as(x)) for x, y in pairs])


def copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy the second of each pair into the first. A GPU copies all of one dtype in one launch."""
    kinds: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        kinds.setdefault((target.dtype, target.device), []).append((target, source))
    for alike in kinds.values():
        torch._foreach_copy_([x for x, _ in alike], [x for _, x in alike])


def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    copies = {name: torch.empty_like(x) for name, x in tensors.items()}
    copy_all([(copies[name], x) for name, x in tensors.items()])
    return copies
