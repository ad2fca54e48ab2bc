"""Statistics that keep up with a run's first rollout.

The first observations say nothing of the spread to come if every episode starts alike. So for one
rollout, the normalisers also learn from each view that they would get badly wrong, before the
actors see it. The rollout stores the features that the actors were given.
"""

from collections.abc import Callable

import torch

from mappo.models.networks import Networks
from mappo.spec import View
from mappo.system.ranks import Ranks

LARGEST_MEAN_SQUARE = 3.0  # of a view's standardised readings, which should be about 1


def keep_up(networks: Networks, ranks: Ranks, view: View, before: Callable[[], None]) -> None:
    """`before` is called ahead of any change, for what still needs the old statistics."""
    held = networks.held_statistics()
    seen = [
        (networks.players[name].featurizer, slots.observation, slots.observed)
        for name, slots in view.groups.items()
        if name not in held
    ]
    if networks.state is not None:
        seen.append((networks.state, view.state, torch.ones_like(view.first)))
    wrong = [x.misfit(tree, observed) > LARGEST_MEAN_SQUARE for x, tree, observed in seen]
    for is_wrong, (featurizer, tree, observed) in zip(ranks.any(wrong), seen, strict=True):
        if is_wrong:
            before()
            featurizer.update(tree, observed, ranks)
