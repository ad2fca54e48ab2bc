"""The actor for SMAX's lists of units."""

from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Discrete

import mappo
from mappo.adapters.batched.jaxmarl.loading import make_smax
from mappo.models.smax import MOVES, OWN, ROW
from tests.support.small_tasks import Task, group, numbers
from tests.support.trainers import default_trainer

ALLIES, ENEMIES = 2, 4  # beside the unit itself
WIDTH = (ALLIES + ENEMIES) * ROW + OWN


class Weakest(Task):
    """SMAX's layout, with a reward for attacking the enemy that has the least health."""

    spec = mappo.EnvSpec(group("agent", ALLIES + 1, numbers(WIDTH), Discrete(MOVES + ENEMIES)))

    def observe(self):
        self.seen = self.random(ALLIES + 1, WIDTH)
        return {"agent": self.seen}

    def pay(self, actions):
        health = self.seen[..., ALLIES * ROW : -OWN : ROW]
        return {"agent": actions["agent"] == MOVES + health.argmin(-1)}


def logits(actor, rows):
    observation = torch.cat([rows.flatten(), torch.ones(OWN)])
    return actor(SimpleNamespace(observation=observation), None)


@pytest.fixture
def actor():
    spec = mappo.ActorSpec((), numbers(WIDTH), Discrete(MOVES + ENEMIES), WIDTH, MOVES + ENEMIES)
    actor = mappo.SmaxActor(spec)
    torch.nn.init.normal_(actor.head.weight)
    return actor


def test_the_layout_is_that_of_the_package():
    env = make_smax("5m_vs_6m")
    assert (len(env.unit_features), len(env.own_features)) == (ROW, OWN)
    assert env.unit_features[:3] == ["health", "position_x", "position_y"]
    assert env.num_movement_actions == MOVES


def test_apart_from_their_places_exchanging_two_enemies_exchanges_the_attacks_on_them(actor):
    actor.places.data.zero_()
    rows = torch.rand(ALLIES + ENEMIES, ROW)
    before, after = logits(actor, rows), logits(actor, rows[[1, 0, 2, 5, 4, 3]])
    assert not torch.allclose(before, after)
    torch.testing.assert_close(after, before[[0, 1, 2, 3, 4, 5, 8, 7, 6]], atol=1e-4, rtol=1e-4)


def test_a_unit_out_of_sight_counts_for_nothing(actor):
    rows = torch.rand(ALLIES + ENEMIES, ROW)
    rows[3] = 0
    before = logits(actor, rows)
    actor.places.data[3] += 1
    assert torch.equal(logits(actor, rows), before)


def test_it_learns_to_point_and_a_strangers_run_opens_with_no_trust(monkeypatch, tmp_path):
    keys = ("model.actor=mappo:SmaxActor", "steps=7680", "run_dir=run", "threads=1", "ppo.lr=6e-3")
    *_, metrics = default_trainer(Weakest, *keys)
    assert metrics["return/agent"] > 0.6  # chance is 1 in 9
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    assert type(mappo.Policy.load("run").modules["agent"].actor) is mappo.SmaxActor


def test_another_task_is_told_how_to_drop_it():
    with pytest.raises(mappo.UsageError, match=r"model\.actor=null"):
        default_trainer("mappo/spread", "model.actor=mappo:SmaxActor")
