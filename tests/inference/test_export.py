import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from torch import distributions, nn

from mappo import GroupSpec, UsageError
from mappo.cli import main
from mappo.inference.export import export_onnx
from mappo.spaces import Simplex
from mappo.trees import tree_get
from tests.support.games import Encoder, Hybrid, Talking, lively_policy
from tests.support.stored import read_stored, write_stored

AGENTS = Hybrid.possible_agents


class Deployed:
    """Runs an exported actor from its JSON alone, as a deployer would."""

    def __init__(self, file):
        self.about = json.loads(Path(file).with_suffix(".json").read_text())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session, self.state = onnxruntime.InferenceSession(str(file), options), {}

    def act(self, observations, **others):
        feed = {}
        for port in self.about["inputs"]:
            name, shape = port["name"], (-1, *port["shape"][1:])
            if name.startswith("observation"):
                value = [tree_get(seen, port["path"]) for seen in observations]
            else:
                blank = np.zeros((len(next(iter(feed.values()))), *shape[1:]))
                value = (self.state | others).get(name, blank)
            feed[name] = np.array(value, port["dtype"]).reshape(shape)
        names = [port["name"] for port in self.about["outputs"]]
        results = dict(zip(names, self.session.run(names, feed), strict=True))
        self.state = {into: results[out] for out, into in self.about["feedback"].items()}
        return results


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    group = GroupSpec(AGENTS, Hybrid.sees, Hybrid.does, masked=True)
    extras = {"agent_id": True, "previous_action": True, "previous_reward": True}
    policy = lively_policy({"scout": group}, memory="gru", layer_norm=True, **extras)
    return policy, export_onnx(policy, tmp_path_factory.mktemp("onnx"))["scout"]


@pytest.mark.parametrize("batch", [1, 7])
def test_onnxruntime_plays_whole_episodes_as_the_policy_does(hybrid, batch):
    policy, file = hybrid
    rows = [(env, AGENTS[(env + 1) % 3]) for env in range(batch)]  # one agent of each environment
    played = {row: [] for row in rows}
    for index, agent in rows:
        env = Hybrid()
        for episode in range(2):
            seen, rewards = env.reset(seed=10 * index + episode)[0], {}
            policy.reset()
            while env.agents:
                actions = policy.act(seen, rewards=rewards)
                step = (seen[agent], rewards.get(agent, 0), env.t == 0, actions[agent])
                played[index, agent].append(step)
                seen, rewards, *_ = env.step(actions)

    deployed, fired = Deployed(file), set()
    for step in zip(*played.values(), strict=True):
        seen, rewards, first, wanted = zip(*step, strict=True)
        results = deployed.act(
            seen,
            action_mask=[x["action_mask"] for x in seen],
            agent=[AGENTS.index(agent) for _, agent in rows],
            first=first,
            previous_reward=rewards,
        )
        for key, space in Hybrid.does.items():
            assert results[f"action.{key}"].dtype == space.dtype
            np.testing.assert_allclose(
                results[f"action.{key}"], [x[key] for x in wanted], atol=1e-3
            )
        fired |= set(results["action.fire"].tolist())
    assert len(fired) > 2


def test_the_graph_names_its_batch_axis_and_none_of_the_authors_folders(hybrid):
    deployed = Deployed(hybrid[1])
    declared = [(port["name"], port["shape"]) for port in deployed.about["inputs"]]
    assert [(x.name, x.shape) for x in deployed.session.get_inputs()] == declared
    assert deployed.about["agents"] == list(AGENTS)
    assert b"players.py" not in hybrid[1].read_bytes()


GRID = Tuple([Box(0, 255, (10, 9, 2), np.uint8), Box(0, 1, (3, 3, 2), np.int8)])
CASES = {
    "grids and an LSTM": (GRID, MultiBinary(6), {"memory": "lstm"}, "agent"),
    "own encoder": (Tuple([Discrete(3), Box(-1, 1, ())]), Box(-9, 9, (2, 2), np.float64),
                    {"encoder": Encoder}, "agent"),
    "an actor that mixes agents": (Box(-1, 1, (4,)), Box(-9, 9, (2,)), {"actor": Talking}, "group"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_command_exports(case, capsys):
    sees, does, model, row = CASES[case]
    policy = lively_policy({"scout": GroupSpec(AGENTS, sees, does)}, **model)
    policy.save("saved")
    assert main(["export", "saved", "out/onnx", "--trust"]) == 0
    assert f"is one {row}" in capsys.readouterr().out

    deployed = Deployed("out/onnx/scout.onnx")
    sees.seed(0)
    for step in range(4):
        seen = {agent: sees.sample() for agent in AGENTS}
        wanted = np.stack(list(policy.act(seen).values()))
        got = deployed.act(seen.values(), first=[step == 0] * 3)["action"]
        np.testing.assert_allclose(got[0] if row == "group" else got, wanted, atol=1e-3)


def run_often(file, times=4000, **row):
    """Every output by name, for one row of inputs that is repeated."""
    session = Deployed(file).session
    feed = {name: np.repeat(np.asarray(x)[None], times, 0) for name, x in row.items()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def shares(choices, size):
    return np.bincount(choices, minlength=size) / len(choices)


def test_a_sampled_policy_samples_its_distribution_in_onnxruntime():
    does = Dict(fire=Discrete(4, start=-1), move=Box(-200, 600, (2,)))
    group = GroupSpec(("a",), Box(-1, 1, (3,)), does, masked=True)
    policy = lively_policy({"a": group}, head_gain=0.3, log_std=-2.5)
    policy.mode = "sampled"
    file = export_onnx(policy.save("saved"), "out")["a"]
    seen, mask = np.float32([0.3, -0.2, 0.9]), np.array([True, False, True, True])
    got = run_often(file, observation=seen, action_mask=mask)  # and no input of noise

    wanted = policy.distribution({"a": seen}, {"a": {"action_mask": mask}})["a"]
    assert wanted.probs["fire"][mask].min() > 0.1 and 0 not in got["action.fire"]
    np.testing.assert_allclose(got["distribution.probs.fire"][0], wanted.probs["fire"], atol=1e-5)
    np.testing.assert_allclose(shares(got["action.fire"] + 1, 4), wanted.probs["fire"], atol=0.04)
    for name, measured in (("mean", np.mean), ("std", np.std)):
        exact = getattr(wanted, name)["move"]
        np.testing.assert_allclose(got[f"distribution.{name}.move"][0], exact, atol=1e-2)
        np.testing.assert_allclose(measured(got["action.move"], 0), exact, atol=3)
    about = Deployed(file).about
    assert about["mode"] == "sampled"
    assert [port["name"] for port in about["inputs"]] == ["observation", "action_mask"]


def test_the_command_overrules_the_mode_and_groups_draw_apart(capsys):
    groups = {name: GroupSpec((name,), Box(-1, 1, (1,)), Discrete(2)) for name in "ab"}
    lively_policy(groups, head_gain=0.01).save("saved")
    assert main(["export", "saved", "out", "--sample"]) == 0
    assert "a.onnx is sampled" in capsys.readouterr().out
    a, b = (run_often(f"out/{name}.onnx", observation=np.float32([0]))["action"] for name in "ab")
    np.testing.assert_allclose(shares(2 * a + b, 4), 0.25, atol=0.04)


class Dependent(nn.Module):
    """The key matches the door, and the force is greater for the second door."""

    def __init__(self, spec):
        super().__init__()

    def forward(self, inputs, memory):
        return inputs.features * 0

    def choose_parts(self, zero, inputs, choose):
        door = choose("door", zero + torch.tensor([0.25, 0.75]).log())[..., None]
        choose("key", torch.where(door == torch.arange(2), 0.0, -torch.inf))
        choose("force", distributions.Beta(zero + 0.5 + 3 * door, zero + 2, validate_args=False))
        choose("mix", distributions.Dirichlet(zero + torch.tensor([1.0, 3.0]), validate_args=False))


def test_dependent_parts_are_sampled_in_turn():
    does = Dict(door=Discrete(2), force=Box(0, 1, (1,)), key=Discrete(2), mix=Simplex((2,)))
    policy = lively_policy({"a": GroupSpec(("a",), Box(-1, 1, (1,)), does)}, actor=Dependent)
    file = export_onnx(policy, "out", sample=True)["a"]
    got = run_often(file, 20_000, observation=np.float32([0]), first=True)
    door = got["action.door"]
    assert door.mean() == pytest.approx(0.75, abs=0.02)
    assert (got["action.key"] == door).all()
    assert (got["distribution.probs.key"] == np.eye(2)[door]).all()
    for chosen in (0, 1):
        beta, rows = distributions.Beta(0.5 + 3 * chosen, 2.0), door == chosen
        force, exact = got["action.force"][rows], [float(beta.mean), float(beta.stddev)]
        assert [force.mean(), force.std()] == pytest.approx(exact, abs=0.015)
        told = [got[f"distribution.{name}.force"][rows][0, 0] for name in ("mean", "std")]
        assert told == pytest.approx(exact, abs=1e-5)
    mix = got["action.mix"][:, 0]
    assert [mix.mean(), mix.std()] == pytest.approx([0.25, (3 / 80) ** 0.5], abs=0.01)


class Branching(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        return observation if observation.sum() > 0 else -observation


def test_a_model_that_cannot_be_traced_is_explained_and_leaves_no_file():
    group = GroupSpec(AGENTS, Box(-1, 1, (2,)), Discrete(2))
    with pytest.raises(UsageError, match=r"(?s)group 'scout' cannot be exported.*no branch"):
        export_onnx(lively_policy({"scout": group}, encoder=Branching), "out")
    assert not list(Path("out").iterdir())


def test_model_code_needs_trust(capsys):
    group = GroupSpec(AGENTS, Box(-1, 1, (2,)), Discrete(2))
    lively_policy({"scout": group}, encoder=Encoder).save("saved")
    assert main(["export", "saved", "out"]) == 2
    assert "--trust" in capsys.readouterr().err


def test_a_missing_package_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr("mappo.inference.export.PACKAGES", ("onnx", "not_installed_here"))
    assert main(["export", "saved", "out"]) == 2
    assert "pip install not_installed_here" in capsys.readouterr().err


def test_an_onnxscript_that_is_too_old_for_torch_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: __import__("onnxscript.newer"))
    group = GroupSpec(AGENTS, Box(-1, 1, (2,)), Discrete(2))
    with pytest.raises(UsageError, match=r"do not fit torch.*pip install --upgrade.*onnxscript"):
        export_onnx(lively_policy({"scout": group}), "out")


def test_a_group_name_in_a_file_chooses_no_path(capsys):
    group = GroupSpec(("a",), Box(0, 1, (1,)), Discrete(2))
    document, tensors = read_stored(file := lively_policy({"a": group}).save("theirs"))
    groups = document["policy"]["groups"]
    groups["../outside"] = groups.pop("a")
    write_stored(file, document, {k.replace(".a.", ".../outside."): x for k, x in tensors.items()})
    assert main(["export", "theirs", "out"]) == 2
    assert "plain name" in capsys.readouterr().err
    assert not list(Path().rglob("*.onnx"))
