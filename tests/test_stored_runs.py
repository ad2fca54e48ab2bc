"""Runs that earlier releases wrote, and signed with a key that is only for tests.

They are never regenerated. `recorded.json` holds what the release that wrote format 3 did with
them: its actions for some observations, an evaluation's returns, and the next update's metrics.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mappo
from mappo.cli import main
from tests.support.stored import contents, last_checkpoint, read_stored, rows

FIXTURES = Path(__file__).parent / "fixtures"
RECORDED = json.loads((FIXTURES / "format-3-features" / "recorded.json").read_text())
KEY = "a key for tests only"
# What is settled before the update, and so holds also if the rules of learning are corrected.
# Not the means over episodes, which now count episodes by another rule.
PLAY = ("env_steps", "step_reward/", "league/")
COUNTED = ("optimizer_steps", "lr", "entropy_weight", "bonus", "length")

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


@pytest.fixture(autouse=True)
def as_their_author(scratch_folder, monkeypatch):
    for name in ("format-3-features", "signed"):
        shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)
    Path("state/mappo").mkdir(parents=True)
    Path("state/mappo/key").write_text(KEY)
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))


def resumed(run):
    if run != "callbacks":
        return mappo.Trainer.resume(run)
    with pytest.raises(mappo.UsageError, match="set_attr"):  # format 3 did not sign its calls
        mappo.Trainer.resume(run)
    return mappo.Trainer.resume(run, trust=True)


def arrays(tree):
    if isinstance(tree, dict):
        return {name: arrays(x) for name, x in tree.items()}
    return np.array(tree, np.float32)


@pytest.mark.parametrize("run", RECORDED)
def test_the_policy_and_the_checkpoint_play_as_they_did(run):
    recorded = RECORDED[run]
    for source in (run, last_checkpoint(run)):
        policy = mappo.Policy.load(source)
        for seen, actions in zip(recorded["observations"], recorded["actions"], strict=True):
            played = policy.act(arrays(seen))
            assert played == {agent: pytest.approx(x, abs=1e-4) for agent, x in actions.items()}
    returns = {group: x.mean for group, x in mappo.evaluate(run, episodes=4).scores.items()}
    assert returns == pytest.approx(recorded["returns"], abs=1e-3)


@pytest.mark.parametrize("run", RECORDED)
def test_the_run_goes_on_in_mid_episode_as_it_did_and_finishes(run):
    before = rows(run)
    trainer = resumed(run)
    trainer.train(progress=False)
    after, recorded = rows(run), RECORDED[run]["next_update"]
    expected = {name: x for name, x in recorded.items() if name.startswith(PLAY) or name in COUNTED}
    assert after[: len(before)] == before
    assert {name: after[len(before)][name] for name in expected} == pytest.approx(
        expected, rel=1e-3, abs=1e-4
    )
    update = before[0]["env_steps"]
    assert [row["env_steps"] for row in after] == [*range(update, trainer.config.steps + 1, update)]


@pytest.mark.parametrize("run", RECORDED)
def test_a_resume_keeps_every_weight_moment_and_statistic(run):
    """They are found by their values, since a new format may give them other names."""
    _, old = read_stored(last_checkpoint(run))
    with resumed(run) as trainer:
        trainer.save()
    _, new = read_stored(last_checkpoint(run))
    kept = torch.cat([x.flatten() for x in new.values() if x.is_floating_point()]).double()
    lost = [
        name
        for name, x in old.items()
        if x.is_floating_point() and not torch.isin(x[x.isfinite() & (x != 0)].double(), kept).all()
    ]
    assert not lost


def test_the_command_of_an_interrupted_sweep_finishes_it(capsys):
    done, stopped = contents("sweep/ppo.lr-0.001"), rows("sweep/ppo.lr-0.003/seed-0")
    words = "env.id=mappo/spread env.kwargs.N=2 steps=600 rollout.envs=2 rollout.length=25"
    words += " model.hidden=[4] device=cpu --episodes 2 --seeds 1 --out sweep"
    assert main(["sweep", *words.split(), "--grid", "ppo.lr=1e-3,3e-3,1e-2"]) == 0
    assert "2 to train, 1 already done" in capsys.readouterr().out
    assert contents("sweep/ppo.lr-0.001") == done
    assert rows("sweep/ppo.lr-0.003/seed-0")[: len(stopped)] == stopped
    scores = [json.loads(file.read_text()) for file in Path("sweep").glob("*/seed-0/score.json")]
    assert [score["env_steps"] for score in scores] == [600] * 3


@pytest.mark.filterwarnings("ignore:.*format [12]:mappo.errors.MappoWarning")
@pytest.mark.parametrize("run", ["format-1", "format-2", "format-3"])
def test_an_old_signature_counts_for_its_author_and_for_nobody_else(run, monkeypatch, capsys):
    commands = [
        ["eval", run, "--episodes", "1"],
        ["train", run, "run_dir=again"],
        ["train", "--resume", run, "steps=30"],
    ]
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
        for words in commands:
            assert main(words) == 2 and "--trust" in capsys.readouterr().err
    mappo.Policy.load(run)
    assert [main(words) for words in commands] == [0, 0, 0]
    assert main(["train", "--resume", run, "steps=40"]) == 0  # from what today's code has signed
    assert [row["env_steps"] for row in rows(run)] == [10, 20, 30, 40]
