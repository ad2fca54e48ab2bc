"""The keys that say how to read an environment."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from mappo import Policy
from mappo.errors import MappoWarning, UsageError
from tests.support.habits import LENGTH, Crew, Quiz, Wages, box, returned
from tests.support.playing import row, run, source_of
from tests.support.small_envs import NUMBER, Duel, number
from tests.support.trainers import small_trainer

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


def quiz(**members):
    return type("Variant", (Quiz,), members)


class MaskInObservation(Quiz):
    seen = Dict(clock=NUMBER, mask=MultiBinary(3))

    def observe(self, agent):
        return {"clock": number(self.t), "mask": self.legal(agent)}


MASKED = {
    "mask": MaskInObservation,
    "legal": quiz(infos=lambda self: self.each(lambda a: {"legal": self.legal(a)})),
    "rules.allowed": quiz(
        infos=lambda self: self.each(lambda a: {"rules": {"allowed": self.legal(a)}})
    ),
    "action_mask": quiz(infos=lambda self: {"action_mask": self.each(self.legal)}),
    "avail": quiz(infos=lambda self: {"avail": np.stack([*self.each(self.legal).values()])}),
    "action_masks": quiz(action_masks=lambda self: self.each(self.legal)),
    "get_action_mask": quiz(get_action_mask=Quiz.legal),
    "feasible_actions": quiz(feasible_actions=Quiz.legal),
}


@pytest.mark.parametrize("key", MASKED)
def test_a_mask_elsewhere_is_warned_of_and_then_obeyed(key):
    with pytest.warns(MappoWarning, match=f"looks like an action mask.* env.mask_key={key} to"):
        assert returned(MASKED[key]) < LENGTH
    assert returned(MASKED[key], mask_key=key) == LENGTH


def test_a_method_gives_the_mask_of_the_player_whose_turn_it_is():
    class Turns(Duel):
        def action_masks(self):
            return [self.agent_selection == "a", self.agent_selection == "b"]

    first, second = run(Turns, 2, mask_key="action_masks()")
    assert first.view.groups["b"].action_mask.tolist() == [[[False, True]]]
    assert second.view.groups["a"].action_mask.tolist() == [[[True, False]]]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"legal_actions": lambda self, agent: [0, 2]}, "env.legal_actions seems to list"),
        ({"legal_actions": lambda self, agent: {0, 2}}, "env.legal_actions seems to list"),
        (
            {"valid_actions": property(lambda self: [0, 2] if self.t else [0, 1, 2])},
            "env.valid_actions seems to list",
        ),
        ({"get_mask": lambda self, agent: [0, -np.inf, 0]}, "like a mask for the logits"),
        ({"infos": lambda self: {"p_1": {"mask": [0, 1, 1]}}}, "['mask'] looks like an action"),
    ],
    ids=["list", "set", "only later", "logits", "only the last agent"],
)
def test_other_forms_of_a_mask_are_warned_of(members, words):
    (doubt,) = source_of(quiz(**members)).doubts
    assert words in doubt


def test_what_cannot_be_a_mask_is_not_warned_of():
    told = {"fog_mask": np.ones(7), "valid": True, "available_power": [0.5, 2, 1]}
    told |= {"alive_mask": [1, 0, 1], "neighbor_mask": [1, 1, 0]}
    assert not source_of(quiz(infos=lambda self: self.each(lambda _: told))).doubts
    assert not source_of(quiz(valid_actions=(0, 1, 2))).doubts
    assert not source_of(MaskInObservation, mask_key="action_mask").doubts


class StateInObservation(Quiz):
    seen = Dict(own=NUMBER, state=box(2))

    def observe(self, agent):
        return {"own": number(0), "state": np.float32([self.t / 4, 1])}


@pytest.mark.parametrize(
    ("env", "key"),
    [
        (StateInObservation, "state"),
        (quiz(infos=lambda self: {"p_1": {}, "p_0": {"state": [self.t / 4, 1]}}), "state"),
        (quiz(infos=lambda self: {"__common__": {"world_state": [self.t / 4, 1]}}), "world_state"),
        (quiz(get_state=lambda self: [self.t / 4, 1]), "get_state"),
    ],
)
def test_a_state_elsewhere_is_named_and_then_given_to_the_critic_alone(env, key):
    (reading,) = source_of(env).readings
    assert f"env.state_key={key} " in reading
    steps = run(env, LENGTH, state_key=key)
    assert steps[1].view.state.tolist() == [[0.5, 1]]
    assert (steps[-1].final.state.tolist(), steps[-1].view.state.tolist()) == ([[1, 1]], [[0, 1]])
    with small_trainer(env, {"env.state_key": key}) as trainer:
        assert trainer.config.critic.input == "state"
        assert trainer.policy.groups["p"].observation_space in (NUMBER, Dict(own=NUMBER))


def test_a_state_that_the_reset_lacks_is_found_in_the_steps():
    env = quiz(infos=lambda self: {"state": [self.t, 1]} if self.t else {})
    with pytest.warns(MappoWarning, match="last good state"):
        assert run(env, 2, state_key="state")[1].view.state.tolist() == [[2, 1]]


class Chatty(Quiz):
    seen = Dict(mission=Text(9), body=Dict(at=NUMBER, name=Text(9)))

    def observe(self, agent):
        return {"mission": "go", "body": {"at": number(self.t), "name": agent}}


def test_keys_are_dropped_at_any_depth():
    with pytest.raises(UsageError, match=r"leave it out with env.drop=\[body.name,mission\]"):
        source_of(Chatty)
    view = run(Chatty, 1, drop=["mission", "body.name"])[0].view
    assert list(view.groups["p"].observation) == ["body"]
    assert view.groups["p"].observation["body"]["at"].tolist() == [[[1], [1]]]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (quiz(pay=lambda *_: np.array([1.0, 4.0])), 4 * (2 - 2)),
        (type("Parts", (Wages,), {"pay": lambda *_: {"w_0": [1, 0], "w_1": (3, 2)}}), 4 * 3.5),
        (lambda: Crew(reward=np.array([[1, 0], [3, 2]])), 4 * 3.5),
        (lambda: Crew(NUMBER, Discrete(2), reward=np.array([3, 2])), 4 * 5),
    ],
)
def test_a_vector_reward_is_refused_at_once_and_then_weighed(env, expected):
    with pytest.raises(UsageError, match=r"reward is one number.* env.reward_weights=\[1,1\]"):
        source_of(env)
    assert returned(env, reward_weights=[2, -0.5]) == expected


def test_vector_rewards_in_turns_are_weighed():
    class Parts(Duel):
        def _accumulate_rewards(self):
            self.rewards = {agent: np.array([x, 1.0]) for agent, x in self.rewards.items()}
            super()._accumulate_rewards()

    steps = run(Parts, 2, reward_weights=[1, 100])
    assert [row(step.outcomes, "reward") for step in steps] == [[101, 90], [80, 102]]


class WantsOneHots(MaskInObservation):
    def pay(self, agent, action):
        return float(np.array_equal(action, self.legal(agent)))


def test_one_hot_actions_and_a_mask_key_travel_with_the_policy():
    keys = {"env.one_hot_actions": True, "env.mask_key": "mask"}
    with small_trainer(WantsOneHots, keys) as trainer:
        assert trainer.loop.step()["return/p"] == LENGTH
        policy = Policy.load(trainer.policy.save("policy"))
    env = WantsOneHots()
    assert env.step(policy.act(*env.reset(), deterministic=True))[1] == {"p_0": 1, "p_1": 1}


def test_a_multidiscrete_action_is_sent_as_one_hots_end_to_end():
    class Parts(Quiz):
        does = MultiDiscrete([2, 3], start=[5, -1])

        def infos(self):
            return self.each(lambda _: {"action_mask": [0, 1, 1, 0, 0]})

        def pay(self, agent, action):
            return float(action.tolist() == [0, 1, 1, 0, 0])

    assert returned(Parts, one_hot_actions=True) == LENGTH


def test_tuples_with_one_reward_are_one_agent_unless_told_otherwise():
    def make():
        return Crew(reward=1.0)

    assert "env.agents=2 makes them 2 agents" in source_of(make).readings[0]
    with pytest.warns(MappoWarning, match="one agent plays them all"):
        assert row(run(make, 1)[0].outcomes, "reward") == [1]
    assert row(run(make, 1, agents=1)[0].outcomes, "reward") == [1]
    assert row(run(make, 1, agents=2)[0].outcomes, "reward") == [1, 1]


def test_tuples_of_unlike_parts_are_one_agent_with_no_warning():
    def make():
        return Crew(Tuple([box(3), Discrete(4)]), Tuple([Discrete(2), box(1)]), reward=1.0)

    assert "env.agents=2" in source_of(make).readings[0]
    assert returned(make) == LENGTH


@pytest.mark.parametrize(
    ("seen", "does", "own"),
    [
        (box(2, 3), box(2), (box(3), box())),
        (box(5), MultiDiscrete([3, 3]), (box(5), Discrete(3))),
        (Dict(map=box(5)), Tuple([Discrete(3)] * 2), (Dict(map=box(5)), Discrete(3))),
    ],
    ids=["rows", "one vector for all", "one dict for all"],
)
def test_agents_can_be_stated(seen, does, own):
    def make():
        return Crew(seen, does, reward=2.0)

    assert len(source_of(make).spec.groups["agent"].agents) == 1
    group = source_of(make, agents=2).spec.groups["agent"]
    assert (len(group.agents), group.observation_space, group.action_space) == (2, *own)
    assert returned(make, agents=2) == 8


def test_several_agents_can_be_played_as_one():
    assert "env.agents=1 makes them one" in source_of(Crew).readings[0]
    group = source_of(Crew, agents=1).spec.groups["agent"]
    assert (group.agents, group.action_space) == (("agent_0",), Crew().action_space)
    assert returned(Crew, agents=1) == 16
    assert returned(lambda: Crew(reward=1.0, flags=lambda over: [True, over]), agents=1) == 4


@pytest.mark.parametrize(
    ("env", "keys", "words"),
    [
        (MaskInObservation, {"mask_key": "masks"}, "no mask under 'masks'.*Did you mean 'mask'"),
        (StateInObservation, {"state_key": "global"}, "'global'.*keys there are 'own', 'state'"),
        (StateInObservation, {"drop": ["stat"]}, "env.drop: .*Did you mean 'state'"),
        (Wages, {"reward_weights": [1, 2]}, "has 2 weights, but agent 'w_0' got the reward 1.0"),
        (Wages, {"agents": 3}, "env.agents=3, but the environment says that it has 2"),
        (Crew, {"agents": 3}, "do not hold 3 agents"),
        ("mappo/spread", {"drop": ["x"]}, "env.drop is for Python environments"),
    ],
)
def test_a_key_that_does_not_fit_is_refused(env, keys, words):
    with pytest.raises(UsageError, match=words):
        source_of(env, **keys)
