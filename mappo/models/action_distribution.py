"""What a policy would draw an action from, in the action space's own nesting and units."""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box

from mappo.models.actions import ActionCodec
from mappo.models.bounds import SHARPNESS, Bounds
from mappo.models.distribution import Parameters
from mappo.spaces import nest
from mappo.trees import Tree


@dataclass(frozen=True)
class ActionDistribution:
    """What one agent's action is drawn from, as `Policy.distribution` gives it.

    Each field is nested as the action space is, and holds `None` for a leaf of the other kind.
    """

    probs: Tree
    """For a discrete leaf, each choice's probability, with its entries end to end as in a mask."""
    mean: Tree
    """For a `Box`, the mean before clipping. For a `Simplex`, the mean before the softmax."""
    std: Tree
    """The standard deviation that goes with `mean`."""


def in_space(parameters: Parameters, codec: ActionCodec) -> ActionDistribution:
    """From flat tensors `[..., logits]` and `[..., means]` to trees of `[..., ...]`."""
    found: list[tuple[Tree, Tree, Tree]] = []
    logit, number, scales = 0, 0, iter(codec.bounds)
    for leaf in codec.leaves:
        if not isinstance(leaf.space, Box):
            start, logit = logit, logit + sum(leaf.choices)
            found.append((parameters.probs[..., start:logit], None, None))
            continue
        start, number = number, number + leaf.size
        shape = (*parameters.mean.shape[:-1], *leaf.shape)
        mean, std = (x[..., start:number].reshape(shape) for x in (parameters.mean, parameters.std))
        if isinstance(bounds := next(scales), Bounds):
            centre, radius = (x.float().to(mean.device) for x in (bounds.centre, bounds.radius))
            found.append((None, torch.addcmul(centre, radius, mean), radius * std))
        else:
            found.append((None, SHARPNESS * mean, SHARPNESS * std))
    return ActionDistribution(*(nest(codec.space, each) for each in zip(*found, strict=True)))
