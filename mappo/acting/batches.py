"""A group's observations as tensors `[B, A, ...]`, checked and made into `Slots`."""

from dataclasses import replace

import torch
from torch import Tensor

from mappo.adapters.values import entry
from mappo.errors import UsageError
from mappo.models.placement import move_input
from mappo.models.players import ActorState
from mappo.spaces import choices, leaves, nest
from mappo.spec import GroupSpec, Slots
from mappo.trees import Tree, tree_get, tree_items, tree_map


def as_slots(
    name: str, group: GroupSpec, given: Tree | Slots, device: torch.device, is_first: bool
) -> tuple[Slots, torch.device]:
    """On `device` and in the space's dtypes. Also returns the device that they came from."""
    parts = _observation_parts(name, group, given)
    pairs = zip(parts, leaves(group.observation_space), strict=True)
    tree = nest(group.observation_space, [move_input(x, device, y.dtype) for x, y in pairs])
    if isinstance(given, Slots):
        masks = tree_map(lambda x: x.to(device), replace(given, observation=None))
        return replace(masks, observation=tree), parts[0].device
    first = torch.full(parts[0].shape[:2], is_first, device=device)
    return Slots.everyone(tree, first, _action_mask(name, group, tree)), parts[0].device


def check_batch(state: ActorState, slots: Slots) -> None:
    for _, memory in tree_items(state):
        if len(memory) != len(slots.first):
            raise UsageError(
                f"The policy remembers {len(memory)} environments and was given "
                f"{len(slots.first)}. Call reset() before changing the batch size."
            )


def _observation_parts(name: str, group: GroupSpec, given: Tree | Slots) -> list[Tensor]:
    tree = given.observation if isinstance(given, Slots) else given
    parts, agents = [], len(group.agents)
    for leaf in leaves(group.observation_space, "observation"):
        try:
            parts.append(torch.as_tensor(tree_get(tree, leaf.path)))
            shape = list(parts[-1].shape)
        except (LookupError, TypeError, RuntimeError):
            shape = []
        if shape[1:] != [agents, *leaf.shape]:
            raise UsageError(
                f"group {name!r}, {leaf.name} is {shape or 'missing'}. "
                f"Give [B, A, ...], here [B, {', '.join(map(str, (agents, *leaf.shape)))}]."
            )
    return parts


def _action_mask(name: str, group: GroupSpec, tree: Tree) -> Tensor | None:
    if not group.masked:
        return None
    mask = entry(tree, group.mask_key or "action_mask")
    if not isinstance(mask, Tensor) or mask[0, 0].numel() != sum(choices(group.action_space)):
        raise UsageError(
            f"Group {name!r} has action masks. Give Slots.everyone(tree, first, mask)."
        )
    return mask.flatten(2) != 0
