import json
import random
import shutil
from math import sqrt
from pathlib import Path

import imageio.v3
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from PIL import Image

from mappo import Config, EnvSpec, GroupSpec, Outcome, RunError, Slots, TimeStep, Trainer, View
from mappo.cli import main
from mappo.inference.evaluation import evaluate
from mappo.inference.student import student_t
from mappo.trees import tree_map
from tests.support.games import HERE, TINY, Counting, lively_policy, train

COUNTING = f"env.id={HERE}:Counting"
GROUP = GroupSpec(("a_0",), Box(0, 100, (1,)), Discrete(4))


class Staggered:
    """Episodes of environment b last `lengths[b]` steps, and each step pays `pay`."""

    spec = EnvSpec({"a": GROUP})

    def __init__(self, num_envs, device, lengths=(1, 2, 9), pay=1.0):
        self.num_envs, self.pay = num_envs, float(pay)
        self.lengths = torch.tensor(np.resize(lengths, num_envs))

    def reset(self, seed):
        self.t = torch.zeros_like(self.lengths)
        return self.view()

    def view(self):
        slots = Slots.everyone(self.t.float().view(-1, 1, 1), self.t[:, None] == 0)
        return View({"a": slots}, self.t == 0)

    def step(self, actions):
        self.t = (self.t + 1) % self.lengths
        over = self.t[:, None] == 0
        outcome = Outcome(torch.full(over.shape, self.pay), over, over & False, over & False)
        return TimeStep(self.view(), {"a": outcome})


def test_the_score_is_as_worked_out_by_hand():
    score = evaluate(lively_policy({"a": GROUP}), episodes=3, env=Staggered).scores["a"]
    assert score.returns == [1, 2, 9]  # the first three to end would be 1, 1 and 2
    margin = 4.303 * sqrt(19 / 3)
    wanted = (4, sqrt(19), 4 - margin, 4 + margin, 4)
    assert (score.mean, score.std, score.low, score.high, score.length) == pytest.approx(wanted)


def test_short_episodes_are_not_favoured_when_environments_play_several():
    policy = lively_policy({"a": GROUP})
    score = evaluate(policy, "env.kwargs.lengths=[1,7]", episodes=1199, env=Staggered).scores["a"]
    assert (score.returns.count(1), score.returns.count(7)) == (600, 599)


@pytest.mark.parametrize(
    ("freedom", "quantile"),
    [(1, 12.706), (4, 2.776), (5, 2.571), (9, 2.262), (30, 2.042), (1000, 1.962)],
)
def test_t_quantiles_are_the_tables(freedom, quantile):
    assert student_t(freedom) == pytest.approx(quantile, abs=1e-3)


def test_endless_episodes_and_nan_rewards_are_errors(monkeypatch):
    monkeypatch.setattr("mappo.inference.match.LONGEST_EPISODE", 5)
    policy = lively_policy({"a": GROUP})
    with pytest.raises(RunError, match=r"env\.max_steps"):
        evaluate(policy, episodes=3, env=Staggered)
    with pytest.raises(RunError, match="group 'a' NaN"):
        evaluate(policy, episodes=1, env=lambda num_envs, device: Staggered(num_envs, 0, pay="nan"))


class Gambling(Counting):
    """Draws from every global stream."""

    def observe(self):
        luck = np.float32(random.random() + np.random.rand() + torch.rand(()).item())
        return {agent: seen + luck for agent, seen in super().observe().items()}


@pytest.mark.parametrize(
    ("env", "words", "video"),
    [
        (Gambling, ["fixed.b=random"], True),
        (None, ["env.id=vmas/balance", "env.max_steps=3"], False),
    ],
)
def test_periodic_evaluation_does_not_change_training(env, words, video):
    def weights(*more):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        trainer = Trainer(Config.load(*TINY, "steps=32", *words, *more), env=env)
        evaluated = ["eval/episodes" in metrics for metrics in trainer]
        assert evaluated == [bool(more)] * 2
        return tree_map(torch.clone, dict(trainer.networks.state_dict()))

    evaluating = ("eval.every_steps=1", "eval.episodes=2", "eval.sample=true")
    torch.testing.assert_close(
        weights(), weights(*evaluating, f"eval.video={video}"), rtol=0, atol=0
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on Counting in which `b` always plays 2. Its code is vouched for with --trust."""
    run = tmp_path_factory.mktemp("trained") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(run.parent / "another user"))
        train(COUNTING, f"fixed.b={HERE}:always_two", "env.kwargs.bonus=10", run_dir=run)
    return run


@pytest.fixture
def scored(capfd):
    def scored(*words):
        assert main(["eval", *map(str, words), "--json", "--episodes", "4"]) == 0
        return json.loads(capfd.readouterr().out)["groups"]

    return scored


def test_a_run_brings_its_environment_and_its_fixed_players(trained, scored):
    for path in (trained, trained / "policy.safetensors", trained / "checkpoints/best.safetensors"):
        groups = scored(path, "--trust")
        assert groups["b"]["returns"] == [3 * (2 + 10)] * 4
        assert (groups["a"]["player"], groups["a"]["length"]) == ("policy", 3)


def test_fixed_players_can_be_changed_by_group_or_by_agent(trained, scored):
    script = f"{HERE}:by_step_and_name"
    groups = scored(trained, "--trust", f"fixed.a={script}", "env.kwargs.length=4")
    assert groups["a"]["mean"] == ((0 + 1 + 2 + 3) + 4 * 3) / 2
    groups = scored(trained, "--trust", f"fixed.a_1={script}")
    assert (groups["a"]["agents"], groups["a_1"]["mean"]) == (["a_0"], 9)


def test_null_lets_the_policy_play_for_a_fixed_agent_in_a_game_with_turns(scored):
    train("env.id=classic/tictactoe-v3", "fixed.player_2=random")
    groups = scored("run", "fixed.player_2=null", "fixed.player_1=random")
    assert {k: g["player"] for k, g in groups.items()} == {
        "player_1": "random",
        "player_2": "policy",
    }
    assert groups["player_1"]["returns"] == [-x for x in groups["player_2"]["returns"]]


def test_another_team_size_gets_groups_of_its_own(scored):
    train("env.id=mappo/recall", "model.agent_id=false", "fixed.agent_1=random")
    groups = scored("run", "env.kwargs.N=4")
    assert groups["agent"]["agents"] == ["agent_0", "agent_2", "agent_3"]
    assert groups["agent_1"]["player"] == "random"


def test_a_gpu_run_plays_on_a_cpu_and_a_lone_file_needs_its_environment(scored, capfd):
    train("env.id=mappo/spread", "groups=separate")
    config = Path("run/config.yaml")
    config.write_text(Config.load(config).replace("device=cuda:3").to_yaml())
    shutil.copy("run/policy.safetensors", "lone.safetensors")
    assert main(["eval", "lone.safetensors"]) == 2
    assert "env.id=" in capfd.readouterr().err
    assert scored("lone.safetensors", "env.id=mappo/spread") == scored("run")
    assert scored("run", "--seed", "1") != scored("run") != scored("run", "--greedy")
    assert list(scored("run", "env.id=mpe/simple_spread-v4")) == ["agent_0", "agent_1", "agent_2"]


def chatty():
    print("hello from the environment")
    return Counting()


def test_a_strangers_code_needs_trust_unless_it_is_replaced(trained, scored, capfd):
    assert main(["eval", str(trained)]) == 2
    assert "env.id=" in capfd.readouterr().err
    assert main(["eval", str(trained), COUNTING]) == 2
    assert "always_two" in capfd.readouterr().err
    assert scored(trained, "env.id=tests.inference.test_evaluation:chatty", "fixed.b=random")


def test_ones_own_run_is_trusted_but_a_policy_file_alone_is_not(scored, capfd):
    train(COUNTING)
    assert scored("run")
    train(COUNTING, f"model.encoder={HERE}:Encoder", run_dir="coded")
    assert scored("coded")
    Path("coded/policy.safetensors").rename("alone.safetensors")
    assert main(["eval", "alone.safetensors", COUNTING]) == 2
    assert "--trust" in capfd.readouterr().err
    assert scored("alone.safetensors", COUNTING, "--trust")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ppo.lr=0.1", "ppo.lr cannot be set"),
        ("--episodes 0", "episodes from 1 to"),
        ("--episodes 1000000000000", "1,000,000, which is the limit"),
        ("--episodes nan", "whole number of episodes"),
        ("--seed -1", "a seed from 0"),
        ("--video out.avi", ".gif or .mp4"),
        ("--video nowhere/out.gif", "folder that exists"),
        ("fixed.c=random", "names no group"),
        ("groups.x=[c*]", "matches no agent"),
        ("env.id=mappo/spread fixed={}", "same spaces"),
    ],
)
def test_wrong_words_are_explained(trained, words, message, capfd):
    assert main(["eval", str(trained), "--trust", *words.split()]) == 2
    assert message in capfd.readouterr().err


def test_a_video_of_a_python_environment_has_a_frame_for_each_step(trained, capfd):
    assert main(["eval", str(trained), "--trust", "--episodes=1", "--video", "out.gif"]) == 0
    assert "36.000" in capfd.readouterr().out
    assert imageio.v3.imread("out.gif", index=None)[:, 0, 0, 0].tolist() == [0, 50, 100]


def test_a_video_of_a_tensor_task():
    train("env.id=mappo/recall")
    for name in ("out.gif", "out.mp4"):
        evaluate("run", episodes=1, video=name)
    with Image.open("out.gif") as gif:
        assert gif.n_frames == 5
    assert len(list(imageio.v3.imiter("out.mp4"))) == 5
