"""Agents whose rewards differ in scale, and rare huge rewards."""

import pytest
import torch

import mappo
from tests.support.small_tasks import Match
from tests.support.trainers import default_trainer
from tests.support.updates import Passes, run, weights

SMALL = {"threads": 1, "cpu_tapes": False, "ppo.epochs": 1, "ppo.minibatches": 1}


class Paid(Match):
    """Each agent's pay is multiplied by its `units`, and comes with its `chances`.

    In the updates `shocks`, one reward of agent 0 is `shock`.
    """

    units, chances, shocks, shock, ticks = (1.0, 1.0), (1.0, 1.0), (), -1e6, 0

    def pay(self, actions):
        comes = self.random(2) < torch.tensor(self.chances)
        reward = super().pay(actions)["agent"] * comes * torch.tensor(self.units)
        update, step = divmod(self.ticks, 8)
        self.ticks += 1
        if update in self.shocks and step == 3:
            reward[0, 0] = self.shock
        return {"agent": reward}


def trainer(*keys, callbacks=(), **settings):
    return default_trainer(Paid, SMALL, {"env.kwargs": settings}, *keys, callbacks=[*callbacks])


def scales(updates, **settings):
    return [metrics["value_scale/agent"] for metrics in run(trainer(**settings), updates)]


@pytest.mark.parametrize("units", [(1000.0, 1.0), (-1e-4, 1.0)])
def test_a_small_earner_weighs_as_much_as_a_large_one(units):
    seen = Passes()
    metrics = run(trainer(units=units, callbacks=[seen]), 3)[-1]
    sizes = [abs(x) for x in units]
    assert metrics["reward_lift/agent"] == pytest.approx(max(sizes) / min(sizes), rel=1e-3)
    for actor, critic in zip(seen.actor["agent"], seen.critic["agent"], strict=True):
        for x in (actor.advantage, critic.target):
            one, other = x.flatten(0, 1).std(0)
            assert 0.7 < one / other < 1.4


@pytest.mark.parametrize(
    "settings",
    [{"chances": (1, 0)}, {"chances": (1, 0.1)}, {"units": (1.0, 4.0)}, {"shocks": [0, 2]}],
    ids=["never paid", "seldom paid", "alike", "another's outlier"],
)
def test_other_differences_between_agents_change_nothing(settings):
    both = [trainer({"ppo.balance_rewards": x}, **settings) for x in (True, False)]
    for each in both:
        run(each, 4)
    assert torch.equal(*(weights(each.networks) for each in both))


def test_an_agent_that_has_had_a_large_reward_is_not_lifted():
    history = run(trainer(units=(1e-3, 1.0), shocks=[1], shock=1.0), 3)
    assert [round(x["reward_lift/agent"]) for x in history] == [1000, 1, 1]


def test_what_a_callback_adds_to_the_advantages_is_not_blown_up():
    class AddsNoise(mappo.Callback):
        def on_advantages(self, trainer, batch):
            batch.advantages["agent"] += 500 * torch.randn_like(batch.advantages["agent"])

    seen = Passes()
    run(trainer(units=(1000.0, 1.0), callbacks=[AddsNoise(), seen]), 1)
    one, other = seen.actor["agent"][0].advantage.flatten(0, 1).std(0)
    assert 0.7 < one / other < 1.4


@pytest.mark.parametrize("shock", [-1e6, 1e9])
def test_a_rare_huge_reward_reaches_the_actor_but_not_the_critics_units(shock):
    seen = Passes()
    history = run(trainer(shocks=[1, 4], shock=shock, callbacks=[seen]), 6)
    assert all(0.4 < metrics["value_scale/agent"] < 0.6 for metrics in history)
    assert (seen.actor["agent"][4].advantage * shock).max() > 25 * abs(shock)


def test_huge_rewards_that_keep_coming_are_taken_in_and_forgotten_once_they_stop():
    found = scales(12, shocks=[3, 4, 5, 6])
    assert [x > 1000 for x in found] == [False] * 6 + [True] * 5 + [False]
    assert 0.4 < found[-1] < 0.6


def test_a_huge_reward_in_the_first_rollout_is_forgotten_too():
    assert 0.4 < scales(7, shocks=[0])[-1] < 0.6


def test_the_first_rewards_of_a_sparse_task_are_no_outliers():
    assert scales(4, chances=(0, 0), shocks=[3], shock=1000.0)[-1] > 10
