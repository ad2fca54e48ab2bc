"""A sweep's folder outlasts edits, other defaults, other users and file systems that fail."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest

from mappo import Config, Trainer
from mappo.cli import main
from mappo.studies.sweep import claimed, plan_sweep
from tests.support.processes import Process
from tests.support.stored import contents

TINY = (
    *("env.id=mappo/spread", "env.kwargs.max_cycles=3", "rollout.envs=2", "rollout.length=4"),
    *("steps=8", "model.hidden=[4]", "device=cpu", "replay=off"),
)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def finished(*words, grid=(), out="out"):
    """A sweep of one seed, whose runs train in this process to save time."""
    with claimed(planned := plan_sweep([*TINY, *words], grid, 1, out)):
        for variant in planned.variants:
            own = {"seed": 0, "run_dir": str(planned.run_folder(variant, 0))}
            Trainer(variant.config.replace(own)).train(progress=False)
    return planned.folder


@pytest.fixture
def sweep(capsys):
    def sweep(*words, code=0):
        capsys.readouterr()
        ended = main(["sweep", *TINY, "--seeds=1", "--episodes=0", "--out=out", *words])
        printed = capsys.readouterr()
        assert ended == code and "Traceback" not in printed.err, printed.err
        return printed

    return sweep


@pytest.fixture
def method():
    """A callback's file and the one beside it that it imports, by names that no other test has."""
    file, helper = (Path(f"{name}_{os.urandom(4).hex()}.py") for name in ("method", "helper"))
    helper.write_text("WEIGHT = 1\n")
    file.write_text(f"import {helper.stem}\ndef hook(trainer, metrics): pass\n")
    return f"callbacks.m.id={file}:hook", file, helper


def edit_manifest(folder, **values):
    file = Path(folder, "sweep.json")
    manifest = json.loads(file.read_text())
    manifest["variants"] = {name: x | values for name, x in manifest["variants"].items()}
    file.write_text(json.dumps(manifest))


@pytest.mark.parametrize("which", [1, 2])
def test_results_of_a_file_that_has_changed_are_not_shown_as_current(sweep, method, which):
    finished(method[0])
    assert "1 already done" in sweep(method[0]).out
    file, before = method[which], contents("out")
    text = file.read_text()
    file.write_text(f"{text}VERSION = 2\n")
    printed = sweep(method[0], "--seeds=2", code=2)
    assert f"{file} changed after" in printed.err and "another --out" in printed.err
    assert not printed.out and contents("out") == before
    file.write_text(text)
    assert "final" in sweep(method[0]).out


def test_an_edit_that_breaks_the_file_counts_too(method):
    word, file, _ = method
    finished(word)
    file.write_text("def hook(:\n")
    ending = Process(main, ["sweep", *TINY, word, "--seeds=1", "--episodes=0", "--out=out"]).wait()
    assert (ending.code, ending.out) == (2, "") and f"{file} changed after" in ending.err


def test_an_opponent_that_has_trained_on_counts_as_changed(sweep):
    Trainer(Config.load(*TINY, "run_dir=partner")).train(progress=False)
    finished("fixed.agent_0=partner")
    sweep("fixed.agent_0=partner")
    Trainer.resume("partner", "steps=16").train(progress=False)
    assert "fixed.agent_0 changed after" in sweep("fixed.agent_0=partner", code=2).err


def test_a_score_is_taken_again_when_its_script_has_changed(sweep):
    finished()
    words = ("--episodes=20", "--eval", "fixed.agent_0=scoring_bot.py:act")
    Path("scoring_bot.py").write_text("def act(observation): return 0\n")
    assert "1 to score" in sweep(*words).out
    assert "1 already done" in sweep(*words).out
    before = json.loads(Path("out/seed-0/score.json").read_text())["groups"]
    Path("scoring_bot.py").write_text("def act(observation): return 1 + 1\n")
    assert "1 to score" in sweep(*words).out
    assert json.loads(Path("out/seed-0/score.json").read_text())["groups"] != before

    Path("scoring_bot.py").write_text("def act(:\n")
    ending = Process(main, ["sweep", *TINY, "--seeds=1", "--out=out", *words]).wait()
    assert ending.code == 1 and "the final policy's" not in ending.out


def test_new_seeds_take_the_default_that_the_sweep_began_with(sweep):
    finished()
    edit_manifest("out", **{"ppo.clip": "0.3", "a.key.that.is.gone": "1"})
    assert "ppo.clip=0.3" in sweep("--seeds=2").err
    assert Config.load("out/seed-1").ppo.clip == 0.3
    assert "ppo.clip is 0.3; here it is 0.2" in sweep("ppo.clip=0.2", code=2).err


def test_a_further_method_trains_alone_and_with_the_defaults_that_the_sweep_began_with(sweep):
    finished(grid=["ppo.lr=1,2"])
    edit_manifest("out", **{"ppo.clip": "0.3"})
    before = contents("out/ppo.lr-1.0")
    assert "1 to train, 2 already done" in sweep("--grid", "ppo.lr=1,2,3").out
    assert Config.load("out/ppo.lr-3.0/seed-0").ppo.clip == 0.3
    assert "3 already done" in sweep("--grid", "ppo.lr=1,2,3").out
    assert contents("out/ppo.lr-1.0") == before


def test_a_sweep_scores_again_in_the_mode_that_it_is_asked_for(sweep):
    finished("eval.sample=true")
    for flags, mode in [((), "sampled"), (("--greedy",), "greedy")]:
        printed = sweep("eval.sample=true", "--episodes=2", *flags).out
        assert "1 to score" in printed and f"best {mode} " in " ".join(printed.split())
    assert "1 already done" in sweep("eval.sample=true", "--episodes=2", "--greedy").out


def test_a_key_that_was_given_and_is_now_left_out_is_no_changed_default(sweep):
    finished("ppo.clip=0.3")
    assert "ppo.clip is 0.3; here it is 0.2" in sweep(code=2).err


def test_a_sweep_of_the_first_release_keeps_its_defaults_in_its_default_folder():
    folder = Path("runs/spread-sweep-66a19535")
    shutil.copytree(FIXTURES / "sweep-1" / folder.name, folder)
    edit_manifest(folder, **{"ppo.entropy": "0.01", "model.activation": "tanh"})
    words = "env.id=mappo/spread steps=100 rollout.envs=2 rollout.length=25 model.hidden=[4]"
    planned = plan_sweep([*words.split(), "device=cpu"], ["ppo.lr=1e-3,1e-2"], 2, None)
    assert planned.folder == folder
    found = [(x.config.ppo.entropy, x.config.model.activation) for x in planned.variants]
    assert found == [(0.01, "tanh")] * 2


@pytest.mark.parametrize(
    "key", ["model.actor", "init_from", "env.mask_key", "callbacks.c.id", "fixed.agent_0"]
)
def test_a_manifest_chooses_no_code_and_no_path(sweep, key):
    finished()
    Path("marking.py").write_text("open('marker', 'w').close()\n")
    edit_manifest("out", **{key: "marking.py:anything"})
    assert f"{key} is marking.py:anything" in sweep("--seeds=2", code=2).err
    assert not Path("marker").exists() and not Path("out/seed-1").exists()


def test_a_manifest_chooses_neither_trust_nor_a_folder(sweep):
    finished()
    edit_manifest("out", trust="true", run_dir="elsewhere")
    sweep("--seeds=2", code=2)
    Path("out/sweep.json").write_text('{"variants": {"../elsewhere": {}}}')
    assert "another grid" in sweep(code=2).err
    assert os.listdir() == ["out"]


@pytest.mark.parametrize(
    "link",
    [
        "ppo.lr-2.0",
        "ppo.lr-1.0/seed-1",
        "ppo.lr-1.0/seed-0/log.txt",
        "ppo.lr-1.0/seed-1/x",
        ".lock",
    ],
)
def test_a_link_in_the_folder_leads_no_write_out_of_it(sweep, link):
    finished(grid=["ppo.lr=1,2"])
    Path("mine").mkdir()
    Path("mine/file").write_text("mine")
    place = Path("out", link)
    shutil.rmtree(place) if place.is_dir() else place.unlink(missing_ok=True)
    place.parent.mkdir(exist_ok=True)
    place.symlink_to(Path("mine/file" if link.endswith(("txt", "lock")) else "mine").resolve())
    printed = sweep("--seeds=2", "--episodes=1", "--grid", "ppo.lr=1,2", code=2)
    assert place.name in printed.err and "--trust" in printed.err
    assert contents("mine") == {Path("mine/file"): b"mine"}


def test_a_full_disk_is_explained_and_leaves_the_folder_usable(sweep, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left on device. Free some space" in sweep(code=1).err
    assert not contents("out")
    finished()
    assert "1 already done" in sweep().out


def test_an_empty_manifest_alone_does_not_spoil_a_folder(sweep):
    Path("out").mkdir()
    Path("out/sweep.json").touch()
    finished()
    assert "1 already done" in sweep().out


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_holds_a_sweep(number, sweep, monkeypatch):
    def no_locks(descriptor, operation):
        raise OSError(number, os.strerror(number))

    finished()
    monkeypatch.setattr(fcntl, "flock", no_locks)
    Path("out/.lock").write_text("4242\nanother-node\n")  # as a marker of a killed job would be
    assert "1 already done" in sweep().out
