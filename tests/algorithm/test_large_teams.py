"""Minibatches that split a large team's agents."""

import pytest
import torch
from torch import nn

from mappo.algorithm import rows
from mappo.algorithm.minibatches import Chunking, agents_apart
from mappo.system.ranks import Ranks
from tests.support.small_tasks import Churn, Match
from tests.support.trainers import FROZEN, small_trainer
from tests.support.updates import Passes, final, run, weights

CROWD = {"env.kwargs.agents": 100, "rollout.envs": 2, "rollout.length": 2}


def gradients(monkeypatch, keys, large_team):
    """Each network's gradient, added up over an epoch at fixed weights, and how it was dealt."""
    monkeypatch.setattr(rows, "LARGE_TEAM", large_team)
    common = {"model.agent_id": False, "ppo.minibatches": 3, "ppo.block_steps": 5}
    trainer = small_trainer(Churn, FROZEN, common, keys)
    found = {}
    for net in trainer.loop.learner.learners:
        found[net.norm_name] = added = []
        net.optimizer.add = added.append
    run(trainer, 1)
    return {name: torch.stack(parts) for name, parts in found.items()}


@pytest.mark.parametrize(
    "keys",
    [
        {"critic.pool": "attention", "critic.actions": True, "model.previous_action": True},
        {"model.memory": "gru", "ppo.kl_penalty": 0.2, "ppo.magnet": 0.1},
        {"model.memory": "lstm", "critic.input": "local", "model.agent_id": "digits"},
    ],
    ids=min,
)
def test_the_agents_gradients_add_up_to_that_of_whole_teams(monkeypatch, keys):
    split, whole = (gradients(monkeypatch, keys, size) for size in (2, 100))
    for name in whole:
        torch.testing.assert_close(split[name].sum(0), whole[name].sum(0), rtol=1e-4, atol=1e-4)
    rows = [x["grad_norm/scout"][:, -1].tolist() for x in (split, whole)]
    assert rows[0] != rows[1]


def test_happo_weighs_each_agent_by_the_ratio_of_the_whole_teams_before_it(monkeypatch):
    moved = []
    for size in (2, 100):
        monkeypatch.setattr(rows, "LARGE_TEAM", size)
        # With so large an epsilon, Adam's step is proportional to the gradient.
        keys = {"ppo.order": "sequential", "ppo.adam_eps": 10, "ppo.lr": 30, "ppo.block_steps": 5}
        trainer = small_trainer(Churn, keys, "model.agent_id=false")
        before = weights(trainer.networks)
        run(trainer, 1)
        moved.append(weights(trainer.networks) - before)
    torch.testing.assert_close(*moved, atol=1e-5, rtol=1e-3)


def test_every_minibatch_draws_on_every_chunk_and_each_agents_steps_stay_together():
    steps = torch.arange(4 * 2 * 100).view(4, 2, 100)
    chunking = Chunking(4, 2, chunk=2, wanted_minibatches=4, block_steps=2).by_agent(100)
    (epoch,) = chunking.epochs(1, torch.Generator().manual_seed(0))
    taken = [torch.cat([x.steps(agents_apart(steps)) for x in blocks], 1) for blocks in epoch]
    assert torch.equal(torch.cat(taken, 1).flatten().sort().values, steps.flatten())
    for first, second in taken:
        assert (second == first + 200).all()
        assert len((first // 100).unique()) == 4


def test_a_large_team_learns_from_more_minibatches_than_it_has_steps():
    trainer = small_trainer(Match, CROWD, "ppo.minibatches=8")
    assert final(run(trainer, 6), "step_reward/agent") > 0.8
    learner = trainer.loop.learner
    assert learner.actors["agent"].optimizer.steps == 6 * 2 * 8
    assert learner.critic.optimizer.steps == 6 * 2 * 4


class Gossip(nn.Module):
    communicates = True

    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(2 * spec.features, spec.outputs)

    def forward(self, inputs, memory):
        heard = inputs.features.roll(1, 2)
        return self.head(torch.cat([inputs.features, heard], -1))


@pytest.mark.parametrize(
    ("keys", "code"),
    [({}, {"actor": Gossip}), ({"model.agent_id": True}, {}), ({}, {})],
    ids=["messages", "one-hots", "digits"],
)
def test_an_actor_that_needs_its_slots_is_updated_on_what_it_saw(keys, code):
    trainer = small_trainer(Match, CROWD, FROZEN, keys, "model.head_gain=1", **code)
    assert run(trainer, 1)[0]["kl/agent"] < 1e-9


def test_a_loss_term_gets_whole_teams():
    seen = Passes()
    run(small_trainer(Match, CROWD, callbacks=[seen]), 1)
    assert {batch.advantage.shape[2] for batch in seen.actor["agent"]} == {100}


def test_only_a_hook_that_is_on_the_actor_now_keeps_its_team_whole():
    trainer = small_trainer(Match, CROWD, "ppo.minibatches=8", "ppo.epochs=1")
    optimizer = trainer.loop.learner.actors["agent"].optimizer
    trainer.networks.critic.register_forward_hook(lambda *_: None)
    with trainer.networks.players["agent"].actor.register_forward_hook(lambda *_: None):
        run(trainer, 1)
    assert optimizer.steps == 4
    run(trainer, 1)
    assert optimizer.steps == 4 + 8


def test_a_hook_on_another_rank_keeps_the_team_whole_too():
    class OtherHasAHook(Ranks):
        def any(self, flags):
            return [True] * len(flags)

    policy = small_trainer(Match, CROWD).networks.players["agent"]
    assert rows.learns_by_agent(policy) and not rows.learns_by_agent(policy, OtherHasAHook())
