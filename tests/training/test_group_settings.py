"""`per_group.GROUP.ppo.*` and frozen groups."""

import pytest
import torch

import mappo
from tests.support.runs import equal, newest
from tests.support.small_tasks import Churn
from tests.support.trainers import small_trainer, steps, tiny, trained
from tests.support.updates import run, weights

TAG, A, B = "env.id=mappo/tag", "networks/players.adversary.", "networks/players.agent."


@pytest.mark.parametrize(
    "keys",
    [
        {"lr": 0.1, "lr_schedule": "linear"},
        {"entropy": 1.0},
        {"clip": 0.001},
        {"gamma": 0.1, "gae_lambda": 0.2},
        {"optimizer": "muon"},
        {"kl_penalty": 5.0},
        {"target_kl": 1e-9},
        {"max_grad_norm": 1e-7},
        {"normalize_advantages": False},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_groups_keys_do_for_it_what_the_common_ones_would_and_leave_the_others(keys):
    def actors(settings):
        trainer = small_trainer(Churn, {"model.hidden": [16, 16], "ppo.epochs": 3}, settings)
        run(trainer, 1)
        return {name: weights(x) for name, x in trainer.networks.players.items()}

    own, common, plain = map(actors, [{"per_group.tank.ppo": keys}, {"ppo": keys}, {}])
    assert torch.equal(own["tank"], common["tank"]) and not torch.equal(own["tank"], plain["tank"])
    assert torch.equal(own["scout"], plain["scout"])


def test_a_groups_rates_are_logged():
    (metrics,) = run(small_trainer(Churn, "per_group.tank.ppo.lr=0.5"), 1)
    assert (metrics["lr"], metrics["lr/tank"], metrics["entropy_weight/tank"]) == (0.01, 0.5, 0.01)


def test_a_groups_automatic_entropy_is_that_of_the_task():
    words = ("env.id=classic/tictactoe-v3", "ppo.entropy=0", "per_group.player.ppo.entropy=auto")
    with mappo.Trainer(tiny(*words, "rollout.workers=0")) as trainer:
        assert trainer.config.per_group["player"].ppo.entropy == 0.05


def test_training_each_side_in_turn_keeps_the_other_and_the_critic():
    with mappo.Trainer(tiny(TAG, "per_group.agent.frozen=true", steps(2))) as trainer:
        start = {name: x.clone() for name, x in trainer.loop.shared_state().items()}
        assert "policy_loss/agent" not in list(trainer)[-1]
    first = newest().shared
    assert equal(start, first, B) and not equal(start, first, A)

    swap = ("per_group.agent.frozen=false", "per_group.adversary.frozen=true")
    with mappo.Trainer.resume("run", *swap, steps(4)) as trainer:
        assert equal(first, trainer.loop.shared_state())
        list(trainer)
    second = newest().shared
    assert equal(first, second, A) and not equal(first, second, B)
    assert equal(first, second, "learner/actors/adversary/")
    assert not equal(first, second, "networks/critic.")
    assert list(mappo.Policy.load("run").groups) == ["adversary", "agent"]


def test_a_warm_start_keeps_a_frozen_group_and_the_critic():
    trained(TAG, "run_dir=first")
    first, words = newest("first").shared, ("init_from=first", "per_group.agent.frozen=true")
    with mappo.Trainer(tiny(TAG, *words, "seed=4")) as trainer:
        assert equal(first, trainer.loop.shared_state(), "networks/")
        list(trainer)
    assert equal(first, newest().shared, B)


def test_with_every_group_frozen_the_critic_still_trains():
    with mappo.Trainer(tiny("per_group.agent.frozen=true", "ppo.target_kl=0.1")) as trainer:
        actor, critic = weights(trainer.networks.players), weights(trainer.networks.critic)
        assert "value_loss/agent" in trainer.step()
        assert torch.equal(weights(trainer.networks.players), actor)
        assert not torch.equal(weights(trainer.networks.critic), critic)


def test_a_resume_can_thaw_what_a_callback_froze():
    def freeze(trainer, metrics):
        trainer.networks.players["agent"].frozen = True

    trained(TAG, steps(1), callbacks=[freeze])
    with mappo.Trainer.resume("run", "per_group.agent.frozen=false", callbacks=[freeze]) as trainer:
        assert not trainer.networks.players["agent"].frozen


def test_a_frozen_group_has_no_say_in_the_best_checkpoint():
    words = (TAG, "rollout.length=25", "steps=100", "checkpoint.best=return")
    with mappo.Trainer(tiny(*words, "per_group.agent.frozen=true")) as trainer:
        metrics = trainer.step()
    assert newest().counters.best == metrics["return/adversary"] != metrics["return/agent"]
    swap = ("per_group.agent.frozen=false", "per_group.adversary.frozen=true")
    (metrics,) = mappo.Trainer.resume("run", *swap, "steps=200")
    assert newest().counters.best == metrics["return/agent"]
