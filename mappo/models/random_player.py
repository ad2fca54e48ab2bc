"""A group that plays at random."""

import torch

from mappo.models.distribution import Action, Distribution
from mappo.models.players import ActorState, Player, PolicyStep
from mappo.models.replayable import replayable
from mappo.spec import Slots


@replayable
class RandomPlayer(Player):
    """Uniform over the legal actions, and between a Box's bounds."""

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        codec = self.codec
        zeros = torch.zeros(*slots.acting.shape, codec.width, device=slots.acting.device)
        logits, means = zeros.split([codec.logits, codec.means], -1)
        discrete = (
            Distribution(logits, slots.action_mask, codec.runs, None).sample(generator).discrete
        )
        continuous = means.clone().uniform_(-1, 1, generator=generator) if codec.means else None
        return PolicyStep(
            self.preprocess(slots), codec.to_space(Action(discrete, continuous)), state
        )
