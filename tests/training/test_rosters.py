"""Agents that die, join and take turns, from a Python environment to the update."""

from math import isfinite

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import mappo
from tests.support.small_envs import Counting, Duel, Dying, GuessTheNumber, Scheduled
from tests.support.trainers import FROZEN, RAW, small_trainer
from tests.support.updates import Passes, StandIn, collect, final, run


def advantages(env, length, *keys):
    """Each agent's advantages at its decisions, where a value is the step count."""
    passes = Passes()
    sizes = {"rollout.envs": 1, "rollout.length": length, "ppo.gamma": 0.5, "ppo.gae_lambda": 1}
    trainer = small_trainer(env, FROZEN, RAW, sizes, *keys, critic=StandIn, callbacks=[passes])
    metrics = trainer.loop.step()
    return metrics, [
        batch.advantage[..., slot][batch.mask[..., slot]].tolist()
        for (batch,) in passes.actor.values()
        for slot in range(batch.mask.shape[2])
    ]


def test_an_agent_that_ends_keeps_its_last_reward_and_acts_no_more():
    metrics, (first, second, third) = advantages(Dying, 6)  # Dying checks who is sent an action
    assert first == [1.5 - 0, 1 - 1]
    assert second == [3.75 - 0, 3.5 - 1, 3 - 2, 2 - 3]
    assert len(third) == 6 and third[-1] == 3 - 5
    assert metrics["return/agent"] == pytest.approx((2 + 8 + 18) / 3)
    assert metrics["episode_length/agent"] == 4


class Latecomers(Scheduled):
    """Agent 1 joins at step 2, already finished. Agent 2 joins at step 4."""

    def __init__(self):
        super().__init__([[0]] * 4 + [[0, 2]] * 4)

    def step(self, actions):
        self.taken += len(actions)
        result = super().step(actions)
        if self.t == 2:
            for part, value in zip(result, (self.observe(1), 0, True, False, {}), strict=True):
                part["agent_1"] = value
        return result

    taken = 0


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_samples_equal_actions_when_agents_join_finished_or_on_the_last_step(memory):
    envs, passes = [], Passes()

    def make():
        envs.append(Latecomers())
        return envs[-1]

    keys = {"rollout.envs": 1, "rollout.length": 4, "model.memory": memory, "ppo.epochs": 1}
    trainer = small_trainer(make, keys, callbacks=[passes])
    assert all(isfinite(x) for metrics in run(trainer, 2) for x in metrics.values())
    samples = [batch.mask.sum((0, 1)).tolist() for batch in passes.actor["agent"]]
    assert samples == [[4, 0, 0], [4, 0, 3]]
    assert envs[-1].taken == 11


def test_with_no_final_observation_the_last_one_is_valued_and_one_warning_given():
    class Silent(Counting):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return observations if self.agents else {"agent_0": observations["agent_0"]}, *rest

    with pytest.warns(mappo.MappoWarning, match="'agent_1' was truncated with no final") as caught:
        _, (told, untold) = advantages(Silent, 15)
    assert len(caught) == 1
    assert told[4::5] == [1 + 0.5 * 5 - 4] * 3
    assert untold[4::5] == [2 + 0.5 * 4 - 4] * 3


@pytest.mark.parametrize(
    ("moves", "a", "b", "returns"),
    [
        # a is paid 1, -20, 3, -40, and b -10, 2, -30, 4. Only a slot's own turn is discounted.
        (4, [1 - 20 + 0.5 * (3 - 40) - 0, 3 - 40 - 2], [2 - 30 + 0.5 * 4 - 1, 4 - 3], (-56, -34)),
        (3, [1 - 20 + 0.5 * 3 - 0, 3 - 2], [2 - 30 - 1], (-16, -38)),
        (1, [1], [], (1, -10)),  # the game ends before b moves
    ],
)
def test_a_reward_reaches_the_latest_decision(moves, a, b, returns):
    metrics, got = advantages(lambda: Duel(moves), moves)
    assert got == [a, b]
    assert (metrics["return/a"], metrics["return/b"]) == returns


@pytest.mark.filterwarnings("ignore:.*no final observation")
def test_a_group_with_no_decision_in_a_minibatch_stands_still():
    keys = {"groups": "separate", "rollout.envs": 1, "ppo.minibatches": 8, "ppo.epochs": 1}
    trainer = small_trainer(GuessTheNumber, keys)
    rollout = collect(trainer)
    for name, actor in trainer.loop.learner.actors.items():
        optimizer = actor.optimizer
        assert 0 < optimizer.steps == rollout.inputs.groups[name].acting.sum() < 8


class Unlike(Counting):
    """One agent should choose 2, and the other should push to (0.5, -0.5). Each can get 0."""

    def __init__(self):
        super().__init__(length=1)

    def action_space(self, agent):
        return Discrete(3) if agent == "agent_0" else Box(-1, 1, (2,))

    def step(self, actions):
        self.misses = [actions["agent_0"] != 2, np.abs(actions["agent_1"] - [0.5, -0.5]).sum()]
        return super().step(actions)

    def reward(self, agent):
        return -float(self.misses[agent == "agent_1"])


def test_a_discrete_and_a_continuous_agent_both_learn():
    trainer = small_trainer(Unlike, {"rollout.envs": 8, "ppo.epochs": 6})
    assert final(run(trainer, 20), "return/agent") > -0.1
    actions = trainer.policy.act(
        dict.fromkeys(["agent_0", "agent_1"], torch.zeros(1).numpy()), deterministic=True
    )
    assert actions["agent_1"] == pytest.approx([0.5, -0.5], abs=0.15)
