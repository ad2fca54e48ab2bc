"""A loss that is not finite is traced to its cause."""

import pytest
import torch
from torch import nn

import mappo
from tests.support.trainers import default_trainer

SHORT = {"threads": 1, "rollout.envs": 8}


class MeanOfNone(nn.Linear):
    """Now and then no number is large, and their mean is 0 / 0."""

    def forward(self, seen):
        large = (seen.abs() > 0.95).float()
        return super().forward(seen) * large.sum(-1, keepdim=True) / large.sum(-1, keepdim=True)


def test_an_output_that_is_nan_is_blamed_on_the_model_and_not_on_the_learning_rate():
    trainer = default_trainer("mappo/spread", SHORT, encoder=lambda _: MeanOfNone(18, 8))
    where = r"actor of group 'agent' gave a NaN .* 'agent_\d' at step \d+ of environment \d"
    with pytest.raises(mappo.RunError, match=rf"{where}.*your own encoder") as caught:
        trainer.step()
    assert "ppo.lr" not in str(caught.value)


def test_a_loss_term_that_is_nan_is_not_blamed_on_the_outputs():
    class Spoilt(mappo.Callback):
        def actor_loss(self, batch):
            return batch.log_prob * torch.nan

    with pytest.raises(mappo.RunError, match=r"loss or gradient of the actor.*loss term"):
        default_trainer("mappo/spread", SHORT, callbacks=Spoilt()).step()
