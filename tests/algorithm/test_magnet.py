"""`ppo.magnet`."""

import pytest
import torch

from tests.support.contests import Duel, duel
from tests.support.small_tasks import Churn
from tests.support.trainers import FROZEN, small_trainer
from tests.support.updates import collect, run, weights


def test_its_kl_by_hand():
    trainer = small_trainer(Duel, FROZEN, {"ppo.magnet": 1, "model.head_gain": 1e-9})
    run(trainer, 1)
    trainer.networks.players["agent"].actor.head.bias.data = torch.tensor([0.5, 0.25, 0.25]).log()
    (metrics,) = run(trainer, 1)  # 0.5 ln 1.5 + 0.5 ln 0.75, and not the reverse KL of 0.0566
    assert metrics["magnet_kl/agent"] == pytest.approx(0.05889, abs=1e-4)


def test_the_copy_is_refreshed_every_so_many_updates():
    settings = {"per_group.tank.ppo": {"magnet": 1, "magnet_every": 3}, "model.memory": "gru"}
    trainer, before = small_trainer(Churn, settings), []
    assert list(trainer.loop.learner.magnets) == ["tank"]
    for update in range(7):
        before.append(weights(trainer.networks.players["tank"]))
        run(trainer, 1)
        kept = weights(trainer.loop.learner.magnets["tank"].copy)
        assert torch.equal(kept, before[update - update % 3])


def test_it_keeps_self_play_near_the_mixed_equilibrium_from_which_it_spirals_away():
    """Rock beats scissors by 2, so the equilibrium is 1/4, 1/2, 1/4."""

    def distance(magnet):
        game = duel(payoff=((0, -1, 2), (1, 0, -1), (-2, 1, 0)))
        sizes = {"rollout.envs": 1024, "rollout.length": 1, "ppo.entropy": 0}
        trainer = small_trainer(game, sizes, {"ppo.magnet": magnet, "ppo.magnet_every": 5})
        run(trainer, 40)
        chosen = [collect(trainer).decisions["agent"].action.discrete.flatten() for _ in range(20)]
        shares = torch.stack([x.bincount(minlength=3) / len(x) for x in chosen])
        return (shares - torch.tensor([0.25, 0.5, 0.25])).abs().mean()

    assert distance(1) < 0.15 and distance(0) > 0.25
