import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from mappo import Callback, Config, GroupSpec, Slots, Trainer, UsageError, evaluate
from mappo.inference.fixed_players import EarlierRun
from mappo.inference.scripted_player import ScriptedPlayer
from mappo.models.players import ActorState
from mappo.models.random_player import RandomPlayer
from tests.support.games import HERE, TINY, Encoder, first_legal, lively_policy, train

COUNTING = f"env.id={HERE}:Counting"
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
    player = EarlierRun(group, True, policy.actor_for(group), saved=None)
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
