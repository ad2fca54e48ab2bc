import pytest
import torch
from gymnasium.spaces import Dict, Discrete

from mappo import EnvSpec, UsageError
from mappo.adapters.wrappers import regrouped
from mappo.groups import as_globs, assign_groups, auto_groups, single_out
from tests.support.small_tasks import Match, Task, group, numbers
from tests.support.trainers import small_trainer
from tests.support.updates import final, run

SMALL, LARGE = ((Dict(scan=numbers(width)), Discrete(2)) for width in (3, 5))
SPEC = EnvSpec(auto_groups({"red_0": SMALL, "blue_0": SMALL, "red_1": SMALL, "red_2": LARGE}))


def members(spec):
    return {name: list(group.agents) for name, group in spec.groups.items()}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("auto", {"red": ["red_0", "red_1"], "blue": ["blue_0"], "red_2": ["red_2"]}),
        ("shared", {"agent": ["red_0", "red_1", "blue_0"], "red": ["red_2"]}),
        ("separate", {name: [name] for name in ("red_0", "red_1", "blue_0", "red_2")}),
        (
            {"a": ["*_0"], "b": ["red_1"], "c": ["red_[2-9]"]},
            {"a": ["red_0", "blue_0"], "b": ["red_1"], "c": ["red_2"]},
        ),
    ],
)
def test_each_rule_and_its_stored_form(rule, expected):
    spec = assign_groups(SPEC, rule)
    assert members(spec) == expected
    assert assign_groups(SPEC, as_globs(spec)) == spec


@pytest.mark.parametrize(
    ("agents", "name"),
    [
        (["0", "65537"], "agent"),
        ([0, 1], "agent"),
        (["p1", "p2"], "p"),
        (["a.b/1", "a.b/2"], "a_b"),
    ],
)
def test_a_group_is_named_without_the_number(agents, name):
    assert members(EnvSpec(auto_groups(dict.fromkeys(agents, SMALL)))) == {name: agents}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"all": ["*"]}, r"observation\['scan'\] is .*\(3,\).* 'red_0' and .*\(5,\).* 'red_2'"),
        ({"a": ["red*"]}, "'blue_0' matches nothing"),
        ({"a": ["*"], "b": ["blue*"]}, "'blue_0' matches a and b"),
        ({"a": ["*"], "b": ["green*"]}, r"groups\.b=.* matches no agent"),
        ({"a/b": ["*"]}, "letters, digits"),
    ],
)
def test_a_wrong_rule_is_explained(rule, message):
    with pytest.raises(UsageError, match=message):
        assign_groups(SPEC, rule)


def test_one_agent_can_be_fixed_by_name():
    groups = members(single_out(SPEC, ["red_1"]))
    assert (groups["red"], groups["red_1"]) == (["red_0"], ["red_1"])
    with pytest.raises(UsageError, match=r"fixed\.green names no group"):
        single_out(SPEC, ["green"])


class Mixed(Task):
    """Agents see their own number, and are paid that plus their action. Only `b` has a mask."""

    spec = EnvSpec(
        group("a", 2, Discrete(9), Discrete(3))
        | group("b", 1, Discrete(9), Discrete(3), masked=True)
    )

    def observe(self):
        return {"a": torch.tensor([[1, 2]]), "b": torch.tensor([[3]])}

    def mask(self, name):
        return torch.tensor([[[True, False, True]]]) if name == "b" else None

    def pay(self, actions):
        return {name: 10 * seen + actions[name] for name, seen in self.observe().items()}


def test_regrouping_keeps_each_agents_observation_mask_action_and_reward():
    spec, cpu = assign_groups(Mixed.spec, {"x": ["a_1"], "y": ["a_0", "b_0"]}), torch.device("cpu")
    env = regrouped(Mixed(1, cpu), spec, cpu)
    x, y = env.reset(0).groups.values()
    assert (x.observation.tolist(), y.observation.tolist()) == ([[2]], [[1, 3]])
    assert x.action_mask is None and y.action_mask.int().tolist() == [[[1, 1, 1], [1, 0, 1]]]
    outcomes = env.step({"x": torch.tensor([[1]]), "y": torch.tensor([[0, 2]])}).outcomes
    assert [outcome.reward.tolist() for outcome in outcomes.values()] == [[[21]], [[10, 32]]]


class Roles(Match):
    """Two agents see the same, and each is paid for naming its own slot."""

    def pay(self, actions):
        return {"agent": actions["agent"] == torch.arange(2)}


@pytest.mark.parametrize(
    ("keys", "name", "best"),
    [
        ("model.agent_id=true", "agent", 1),
        ("model.agent_id=false", "agent", 0.5),
        ("groups=separate", "agent_1", 1),
    ],
)
def test_agents_specialise_by_their_id_or_in_separate_groups(keys, name, best):
    history = run(small_trainer(Roles, keys, {"rollout.envs": 32, "ppo.epochs": 4}), 12)
    assert final(history, f"return/{name}") == pytest.approx(best, abs=0.07)


@pytest.mark.parametrize("name", ["train", "values", "training"])
def test_a_group_may_be_named_like_a_modules_attribute(name):
    trainer = small_trainer(Match, {"groups": {name: ["*"]}, "steps": 32, "critic.input": "local"})
    assert list(trainer.train(progress=False).groups) == [name]
