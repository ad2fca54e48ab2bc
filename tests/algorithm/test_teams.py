"""`env.reward=team`. Agent i is paid i + 1 per step, and every value is the step count."""

import pytest

import mappo
from tests.support.small_envs import Dying, Scheduled
from tests.support.trainers import FROZEN, RAW, small_trainer
from tests.support.updates import Passes, StandIn

KEYS = {"env.reward": "team", "critic.input": "state", "rollout.envs": 1}
PLAIN_SUMS = {"ppo.gamma": 1, "ppo.gae_lambda": 1}


class FromState(StandIn):
    def forward(self, inputs, memory):
        return inputs.state.expand_as(inputs.groups["agent"].live) + 0 * self.unused


def update(env, length, *keys):
    """Each agent's value targets and its number of decisions, and the metrics."""
    passes, keys = Passes(), (FROZEN, RAW, KEYS, PLAIN_SUMS, {"rollout.length": length}, *keys)
    metrics = small_trainer(env, *keys, critic=FromState, callbacks=[passes]).loop.step()
    (critic,), (actor,) = passes.critic["agent"], passes.actor["agent"]
    pairs = zip(critic.target.unbind(2), critic.mask.unbind(2), strict=True)
    targets = [pytest.approx(target[mask].tolist(), abs=1e-5) for target, mask in pairs]
    return targets, actor.mask.sum((0, 1)).tolist(), metrics


def test_the_dead_keep_learning_from_the_teams_mean():
    targets, decisions, metrics = update(Dying, 6)
    # The team gets 6, 6, 5, 5, 3, 3, over three slots.
    assert targets == [[x / 3 for x in (28, 22, 16, 11, 6, 3)]] * 3
    assert decisions == [2, 4, 6]
    assert metrics["return/agent"] == pytest.approx((2 + 8 + 18) / 3)  # the environment's own


def test_without_it_each_has_its_own_return():
    targets, _, _ = update(Dying, 6, {"env.reward": "individual"})
    assert targets == [[2, 1], [8, 6, 4, 2], [18, 15, 12, 9, 6, 3]]


def test_teams_share_only_among_themselves():
    teams = {"env.teams": {"red": ["agent_[01]"], "blue": ["agent_2"]}}
    red = [5, 3.5, 2, 1, 0, 0]  # from 3, 3, 2, 2, 0, 0 over two slots
    assert update(Dying, 6, teams)[0] == [red, red, [18, 15, 12, 9, 6, 3]]


@pytest.mark.parametrize(("time_limit", "bootstrap"), [("bootstrap", 3), ("terminal", 0)])
def test_a_time_limit_bootstraps_the_dead_too(time_limit, bootstrap):
    def env():
        return Scheduled([[0, 1], [1], [1], [1]])

    targets, decisions, _ = update(env, 3, {"env.time_limit": time_limit})
    assert targets == [[x + bootstrap for x in (3.5, 2, 1)]] * 2
    assert decisions == [1, 3]


def test_a_comeback_closes_the_old_return_and_opens_a_new_one():
    def env():
        return Scheduled([[0, 1], [1], [1], [0, 1], [0, 1]])

    targets, decisions, _ = update(env, 4)
    # The team's means are 1.5, 1, 1.5 and 1.5, and then the time limit is worth 4.
    assert targets == [[4, 2.5, 1.5, 5.5], [9.5, 8, 7, 5.5]]
    assert decisions == [2, 4]


def test_every_agent_needs_a_team():
    with pytest.raises(mappo.UsageError, match=r"env\.teams: agent 'agent_2' matches nothing"):
        small_trainer(Dying, KEYS, {"env.teams": {"red": ["agent_[01]"]}})
