import shutil

import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from mappo import (
    Callback,
    Config,
    GroupSpec,
    MappoWarning,
    Policy,
    Slots,
    Trainer,
    UsageError,
    evaluate,
)
from mappo.inference.fixed_players import PlayerSource
from mappo.inference.scripted_player import ScriptedPlayer
from mappo.models.players import ActorState
from mappo.models.random_player import RandomPlayer
from tests.support.games import HERE, TINY, Counting, Encoder, first_legal, lively_policy, train
from tests.support.trainers import small_trainer

COUNTING = f"env.id={HERE}:Counting"
CPU = torch.device("cpu")
SEES = Box(0, 100, (1,))


def slots(batch, mask=None):
    return Slots.everyone(torch.rand(batch, 1, 1), torch.zeros(batch, 1, dtype=torch.bool), mask)


def test_random_is_uniform_over_what_is_legal():
    group = GroupSpec(("a",), SEES, Tuple([Discrete(4, start=1), Box(2, 10, ())]), masked=True)
    mask = torch.tensor([True, False, True, True]).expand(6000, 1, 4)
    generator = torch.Generator().manual_seed(0)
    choice, number = (
        RandomPlayer(group, True).step(slots(6000, mask), ActorState(), generator).action
    )
    shares = choice.flatten().bincount() / 6000
    assert shares.tolist() == pytest.approx([0, 1 / 3, 0, 1 / 3, 1 / 3], abs=0.025)
    assert (number.histc(4, 2, 10) / 6000).tolist() == pytest.approx([0.25] * 4, abs=0.025)


def test_a_script_gets_its_mask_and_is_asked_only_where_its_agent_acts():
    group = GroupSpec(("a",), SEES, Discrete(3), masked=True)
    mask = torch.tensor([[[0, 1, 1]], [[0, 0, 0]], [[0, 0, 1]]]).bool()
    yes, acting = torch.ones(3, 1, dtype=torch.bool), mask.any(-1)
    given = Slots(torch.zeros(3, 1, 1), yes, yes, acting, ~yes, mask)
    action = ScriptedPlayer(group, True, first_legal).step(given, ActorState(), None).action
    assert action[acting].tolist() == [1, 2]


def test_an_earlier_run_plays_with_its_own_normalisers_and_memory():
    group = GroupSpec(("a",), SEES, Box(-9, 9, (2,)))
    policy = lively_policy({"a": group}, memory="gru")
    player = PlayerSource.read(str(policy.save("earlier")), CPU, False).player(group, True)
    recall = player.initial_state(4)
    for given in (slots(4), slots(4)):
        player.featurizer.update(50 * given.observation, given.observed)  # as its new run does
        move = player.step(given, recall, None)
        torch.testing.assert_close(move.action, policy.act_batch({"a": given})["a"])
        recall = move.state


class Watch(Callback):
    def on_rollout(self, trainer, rollout):
        self.paid = rollout.outcomes["b"].reward.clone()  # which is what it played
        self.shown = rollout.inputs.groups["b"].action.clone()


def always_three():
    """A saved policy with a memory, whose samples are all 3."""
    policy = lively_policy({"b": GroupSpec(("b_0",), SEES, Discrete(4))}, memory="gru")
    policy.modules["b"].actor.head.bias.data[3] = 1000
    return policy.save("earlier").parent


@pytest.mark.parametrize(
    ("how", "played"), [("random", {0, 1, 2, 3}), (f"{HERE}:always_two", {2}), ("earlier", {3})]
)
def test_a_fixed_group_is_shown_to_the_critic_and_is_not_trained(how, played):
    always_three()
    words = (COUNTING, f"fixed.b={how}", "critic.actions=true", "rollout.length=32", "steps=128")
    trainer = Trainer(Config.load(*TINY, *words), callbacks=(watch := Watch()))
    for metrics in trainer:
        assert set(watch.paid.unique().tolist()) == played
        assert torch.equal(watch.shown.argmax(-1).float(), watch.paid)
        assert {"kl/a", "return/b"} <= set(metrics) and "kl/b" not in metrics
    assert list(trainer.policy.groups) == ["a"]
    assert not list(trainer.networks.players["b"].parameters())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("fixed.b=nowhere", "no such run"),
        ("fixed.c=random", "names no group and no agent"),
        (f"fixed.b={HERE}:out_of_range", r"'b_0' returned 7.*Discrete\(4\)"),
        (f"fixed.b={HERE}:TINY", "must be a function"),
        (f"fixed.b={HERE}:Counting", "__call__"),
        (f"fixed.b={HERE}:Encoder", "no argument but `agent`.*'space'"),
        ("fixed={a: random, a_0: random, a_1: random}", "each of its agents is fixed"),
        ("fixed.b=unlike", r"action is Discrete\(2\)"),
        ("fixed.b=coded", "trust=true"),
    ],
)
def test_a_wrong_fixed_player_is_explained(word, message):
    lively_policy({"b": GroupSpec(("b_0",), SEES, Discrete(2))}).save("unlike")
    lively_policy({"b": GroupSpec(("b_0",), SEES, Discrete(4))}, encoder=Encoder).save("coded")
    with pytest.raises(UsageError, match=message):
        train(COUNTING, word)


@pytest.mark.parametrize("sample", [False, True])
def test_a_run_against_itself_plays_both_sides_by_one_rule(sample):
    train(COUNTING)  # which is still close to uniform, so samples and greedy actions differ
    alone, against = (
        evaluate("run", *words, episodes=20, sample=sample).scores
        for words in ([], ["fixed.b=run"])
    )
    assert against == alone
    assert (len(set(against["b"].returns)) > 1) == sample


def mostly_three(mode):
    """Plays 3 greedily, and every action when it samples. Counting pays it its action."""
    agents = {"a": ("a_0", "a_1"), "b": ("b_0",)}
    groups = {name: GroupSpec(x, SEES, Discrete(4)) for name, x in agents.items()}
    policy = lively_policy(groups, head_gain=1e-9)
    for module in policy.modules.values():
        module.actor.head.bias.data[3] = 0.1
    policy.mode = mode
    return policy.save(mode).parent


@pytest.mark.parametrize(("mode", "played"), [("greedy", {3}), ("sampled", {0, 1, 2, 3})])
def test_a_fixed_run_keeps_its_own_mode_in_training_and_in_evaluation(mode, played):
    words = [COUNTING, f"fixed.b={mostly_three(mode)}", "rollout.length=32", "steps=64"]
    words += ["eval.every_steps=64", f"eval.sample={mode == 'greedy'}", "critic.actions=true"]
    trainer = Trainer(Config.load(*TINY, *words), callbacks=(watch := Watch()))
    assert (trainer.step()["eval/return/b"] == 9) == (mode == "greedy")
    assert set(watch.paid.unique().tolist()) == played
    for sample, wanted in ((None, mode), (True, "sampled"), (False, "greedy")):
        result = evaluate(trainer.run_dir, sample=sample, episodes=10)
        assert result.lineup.modes == {"b": wanted}
        assert (result.scores["b"].mean == 9) == (wanted == "greedy")


@pytest.mark.parametrize("mode", ["greedy", "sampled"])
def test_a_member_of_a_league_keeps_its_own_mode(mode):
    words = ["league.past=0.5", f"league.others.x={mostly_three(mode)}"]
    with small_trainer(Counting, *words) as trainer:
        (other,) = trainer.parts.setup.league_others.values()
        seen, generator = slots(200), torch.Generator().manual_seed(0)
        action = other["b"].step(seen, other["b"].initial_state(200), generator).action
    assert set(action.flatten().tolist()) == ({3} if mode == "greedy" else {0, 1, 2, 3})


class Counter:
    """Plays the number of moves that it has made, and checks that against the step that it sees."""

    def __init__(self, agent):
        self.agent, self.moves = agent, 0

    def __call__(self, observation, agent):
        assert (agent, observation[0]) == (self.agent, self.moves)
        self.moves += 1
        return self.moves - 1


COUNTER = "tests.inference.test_fixed:Counter"


@pytest.mark.parametrize(
    "words",
    [
        ["eval.every_steps=1", "eval.episodes=5"],
        ["critic.actions=true", "env.kwargs.length=9", "env.max_steps=3"],
        ["model.previous_action=true"],
    ],
)
def test_a_class_has_an_instance_for_each_agent_environment_and_episode(words):
    with small_trainer(Counting, f"fixed.a={COUNTER}", "rollout.length=4", *words) as trainer:
        assert [trainer.step() for _ in range(4)][-1]["return/a"] == 0 + 1 + 2
        result = evaluate(trainer.policy, env=Counting, episodes=40)
    assert result.scores["a"].returns == [3] * 40


def test_a_class_can_join_a_league():
    words = [
        "league.past=0.5",
        f"league.others.counter={COUNTER}",
        "league.sides={a: [a*], b: [b*]}",
    ]
    with small_trainer(Counting, *words, "rollout.length=4") as trainer:
        assert "league/score/counter" in [trainer.step() for _ in range(12)][-1]


class Idle:
    def __call__(self, observation):
        return 0


def test_a_resume_does_not_put_a_new_instance_into_the_middle_of_an_episode():
    train("env.id=mappo/recall", "fixed.agent_1=tests.inference.test_fixed:Idle")
    with Trainer.resume("run", "steps=32") as trainer:
        assert trainer.loop.collector.view.first.all()


@pytest.mark.parametrize("loaded", [False, True])
def test_a_policy_is_evaluated_by_the_rules_of_its_run(loaded):
    words = [f"fixed.b={mostly_three('greedy')}", "env.max_steps=2", "env.kwargs.bonus=10"]
    policy = train(*words, env=Counting)
    policy = Policy.load("run") if loaded else policy
    shutil.rmtree("greedy")  # the opponent is the one that the run met
    score = evaluate(policy.to("cpu"), env=Counting, episodes=3).scores["b"]
    assert (score.mean, score.length) == (2 * (3 + 10), 2)
    score = evaluate(policy, f"fixed.b={HERE}:always_two", "env.max_steps=1", env=Counting).scores[
        "b"
    ]
    assert score.mean == 2 + 10


def test_a_loaded_policy_does_not_vouch_for_its_run(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        train(COUNTING, f"fixed.b={HERE}:always_two")
    policy = Policy.load("run")
    with pytest.raises(UsageError, match=r"always_two.*trust"):
        evaluate(policy, env=Counting)
    assert evaluate(policy, trust=True, episodes=2).scores["b"].mean == 6


def test_a_policy_whose_run_is_gone_says_so():
    train(COUNTING, "env.max_steps=2")
    policy = Policy.load("run")
    shutil.rmtree("run")
    with pytest.warns(MappoWarning, match="run is gone"):
        assert evaluate(policy, env=Counting, episodes=2).scores["a"].length == 3
