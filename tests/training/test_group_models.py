"""`per_group.GROUP.model.*`, from the plan to the policy's file."""

from pathlib import Path

import pytest
import torch
from torch import nn

import mappo
from mappo import Config, Policy, Trainer, UsageError
from mappo.cli import main
from mappo.models.networks import OwnModels
from mappo.training.build import build_parts
from tests.support.runs import assert_same_run
from tests.support.trainers import steps, tiny, trained

TAG, HERE = "env.id=mappo/tag", __name__  # three of `adversary`, and one `agent`
OWN = [f"per_group.agent.model.{x}" for x in ("hidden=[5,6]", "memory=gru", "memory_size=7")]
OWN += [f"per_group.agent.model.{x}" for x in ("activation=tanh", "previous_action=true")]
MODELS = """
from torch import nn

class Actor(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.features, spec.outputs)
    def forward(self, inputs, memory):
        return super().forward(inputs.features)

class Encoder(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 9)
"""


class Linear(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.features, spec.outputs)

    def forward(self, inputs, memory):
        return super().forward(inputs.features)


class Other(Linear):
    pass


class TooWide(Linear):
    def forward(self, inputs, memory):
        return inputs.features


def parts(*words, **own):
    return build_parts(tiny(TAG, *words), None, OwnModels(**own))


def widths(module):
    return [x.out_features for x in module.modules() if isinstance(x, nn.Linear)]


def kinds(policy):
    return {name: type(x.actor).__name__ for name, x in policy.modules.items()}


def assert_same_play(one, other):
    torch.manual_seed(0)
    for _ in range(3):
        shapes = {k: (20, len(x.agents), *x.observation_space.shape) for k, x in one.groups.items()}
        seen = {name: torch.randn(shape) for name, shape in shapes.items()}
        torch.testing.assert_close(one.act_batch(seen, True), other.act_batch(seen, True))


def test_the_keys_reach_one_actor_and_neither_the_other_nor_the_critic():
    networks = parts(*OWN).networks
    agent, adversary = (networks.players[name] for name in ("agent", "adversary"))
    assert (widths(agent), widths(adversary)) == ([5, 6, 5], [8, 5])
    assert agent.initial_state(2).memory.shape == (2, 1, 7)
    assert adversary.initial_state(2).memory is adversary.initial_state(2).previous_action is None
    assert widths(networks.critic) == widths(parts().networks.critic)
    assert networks.critic.initial_memory(2) is None


def test_such_a_run_resumes_exactly_and_its_policy_loads_and_plays():
    policy = trained(TAG, *OWN, "run_dir=whole").policy
    trained(TAG, *OWN, steps(2), f"schedule_{steps(4)}")
    Trainer.resume("run", steps(4)).train(progress=False)
    assert_same_run("whole", "run")
    assert_same_play(policy, Policy.load("run"))
    against = trained(TAG, "fixed.agent=run", "run_dir=against", steps(1))
    assert against.loop.collector.states["agent"].memory.shape == (4, 1, 7)
    with pytest.raises(UsageError, match=r"cannot change per_group\.agent\.model\.hidden"):
        Trainer.resume("run", "per_group.agent.model.hidden=[9]")


def test_a_groups_own_model_wins_over_the_common_one_also_in_its_file():
    words = ("per_group.agent.model.actor=null", steps(1))
    policy = trained(TAG, *words, actor=Linear).policy
    assert kinds(policy) == {"adversary": "Linear", "agent": "Actor"}
    loaded = Policy.load(policy.save("alone"), actor=Linear)
    assert kinds(loaded) == kinds(Policy.load("run")) == kinds(policy)
    assert_same_play(policy, loaded)


def test_one_class_cannot_stand_for_two_groups_models():
    words = [f"per_group.agent.model.actor={HERE}:Linear", steps(1)]
    file = trained(TAG, *words).policy.save("alone")
    assert kinds(Policy.load(file, actor=Other)) == {"adversary": "Actor", "agent": "Other"}
    words += [f"per_group.adversary.model.actor={HERE}:Other", "run_dir=two"]
    file = trained(TAG, *words).policy.save("alone")
    with pytest.raises(UsageError, match="can stand for only one"):
        Policy.load(file, actor=Other)
    assert kinds(Policy.load(file, trust=True)) == {"adversary": "Other", "agent": "Linear"}


def test_the_critic_reads_a_group_through_that_groups_encoder():
    Path("models.py").write_text(MODELS)
    words = ("per_group.agent.model.encoder=models.py:Encoder", "critic.input=observations")
    networks = parts(*words).networks
    assert list(networks.critic.encoders) == ["agent"]
    assert widths(networks.critic.encoders["agent"]) == [9]
    assert widths(networks.players["adversary"]) == [8, 5]


def test_agent_id_is_chosen_for_a_group_with_its_own_actor_apart_from_the_rest():
    def told_apart(*words, **own):
        return parts(*words, **own).networks.players["adversary"].agent_id

    assert told_apart(f"per_group.agent.model.actor={HERE}:Linear")
    assert told_apart(f"per_group.adversary.model.actor={HERE}:Linear")
    assert told_apart("per_group.adversary.model.actor=null", actor=Linear)
    assert told_apart("model.agent_id=false", "per_group.adversary.model.agent_id=auto")


def test_a_groups_own_actor_is_checked():
    with pytest.raises(UsageError, match="The actor of group 'agent' returned"):
        parts(f"per_group.agent.model.actor={HERE}:TooWide")


def test_a_groups_code_is_found_from_elsewhere_and_imported_for_its_author_only(monkeypatch):
    Path("group_models.py").write_text(MODELS)
    trained(TAG, "per_group.agent.model.actor=group_models.py:Actor", steps(1))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert set(mappo.evaluate("../run", episodes=1).scores) == {"agent", "adversary"}
    Trainer.resume("../run", steps(2)).train(progress=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    for opening in (Policy.load, Trainer.resume, lambda run: Trainer(Config.load(run))):
        with pytest.raises(UsageError, match="trust=True"):
            opening("../run")


def test_the_memory_estimate_counts_a_groups_layers():
    built = parts("per_group.agent.model.hidden=[200,300]", "per_group.agent.model.memory=lstm")
    *actors, critic = (x.weights for x in built.plan.sizes.networks)
    players = built.networks.players.values()
    assert actors == [sum(x.nbytes for x in player.parameters()) for player in players]
    assert critic == parts().plan.sizes.networks[-1].weights
    with pytest.raises(UsageError, match="This run needs about"):
        parts("per_group.agent.model.hidden=[100000,100000]")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["per_group.prey.model.hidden=[4]"], "names no group.*are 'adversary', 'agent'"),
        (["per_group.adversary_1.ppo.lr=0.1"], "is in 'adversary'; groups=separate"),
        (["per_group.agent.frozen=true", "fixed.agent=random"], r"is fixed.*are 'adversary'\.$"),
    ],
)
def test_a_name_that_is_no_trained_group_is_refused(words, message):
    with pytest.raises(UsageError, match=message):
        parts(*words)


def test_the_banner_and_inspect_show_a_groups_own_keys(capsys):
    words = [TAG, *OWN[:2], "per_group.agent.model.agent_id=auto", "rollout.envs=2", "steps=1"]
    for command in ("train", "inspect"):
        assert main([command, *words, "rollout.length=4"]) == 0
        shown = "".join(capsys.readouterr())
        assert "model.hidden=[5,6] model.memory=gru" in shown
    assert "per_group.agent.model.agent_id" in shown
