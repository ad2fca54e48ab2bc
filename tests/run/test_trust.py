"""Resuming your own run just works, and a stranger's imports nothing unless you say so."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium
import pytest

from mappo import Config, MappoWarning, Trainer, UsageError
from mappo.cli import main
from mappo.run.files import pack, unpack
from tests.run.test_resume import Encoder
from tests.support.runs import FAULTY, resume
from tests.support.trainers import steps, tiny, trained

MARKING = "from pathlib import Path\nPath('imported').touch()\n"


def edit_config(*words):
    path = Path("run/config.yaml")
    path.write_text(Config.load(path).replace(*words).to_yaml())


def test_a_run_that_names_code_resumes_for_its_author_only(monkeypatch, capsys):
    trained(FAULTY)
    assert resume(steps(5)) == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    assert resume(steps(6)) == 2 and "--trust" in capsys.readouterr().err
    assert resume(steps(6), "--trust") == 0
    assert resume(steps(7)) == 0  # it is now theirs
    assert Path("someone else/mappo/key").stat().st_mode & 0o077 == 0


def test_naming_the_code_again_vouches_for_it():
    trained(FAULTY)
    Path("run/run.json").unlink()
    assert resume() == 2 and resume(FAULTY) == 0


def test_a_run_that_names_no_code_needs_no_trust():
    trained()
    Path("run/run.json").write_text("[]")
    assert resume() == 0


@pytest.mark.parametrize("key", ["env.id", "model.encoder", "model.critic", "fixed.agent_0"])
def test_code_added_to_a_signed_run_is_not_imported(key):
    trained(FAULTY)
    Path("marking.py").write_text(MARKING)
    edit_config(f"{key}=marking.py:anything")
    edited = pytest.warns(MappoWarning, match=f"has been edited: {key}")
    with edited, pytest.raises(UsageError, match="names code to import"):
        Trainer.resume("run")
    assert not Path("imported").exists()


def test_passing_a_class_does_not_vouch_for_the_name_that_it_replaces():
    trained(encoder=Encoder)
    Path("marking.py").write_text(MARKING)
    edit_config("model.encoder=marking.py:anything")
    Trainer.resume("run", encoder=Encoder).train()
    assert resume() == 2 and not Path("imported").exists()


def test_without_a_home_for_the_key_runs_train_but_are_not_signed(monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", "a file")
    trained(FAULTY)
    assert resume() == 2 and resume("--trust") == 0


STRANGER = """
from pathlib import Path
from torch import nn
from mappo_envs import Spread as Env

Path(__file__).with_name("imported").touch()

def encoder(space):
    return nn.Linear(space.shape[0], 4)

def hook(trainer, metrics):
    pass

def script(observation):
    return 0
"""
COMMANDS = [
    ["inspect", "run"],
    ["train", "run", "run_dir=copy"],
    ["train", "--resume", "run"],
    ["sweep", "run", "--seeds", "1", "--episodes", "1"],
    ["eval", "run", "--episodes", "1"],
]


@pytest.mark.parametrize(
    "word",
    [
        "env.id=code.py:Env",
        "model.encoder=code.py:encoder",
        "callbacks.hook.id=code.py:hook",
        "fixed.agent_0=code.py:script",
    ],
)
def test_no_command_imports_a_strangers_code_and_ones_own_needs_no_flag(word, monkeypatch, capsys):
    Path("code.py").write_text(STRANGER)
    trained(word, "trust=true")  # which is the stranger's word, and not ours
    for words in COMMANDS:
        if words[0] != "sweep" or word.startswith("env"):  # one sweep is enough
            assert main(words) == 0

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    for name, module in sys.modules.copy().items():
        if vars(module).get("__file__") == str(Path("code.py").resolve()):
            del sys.modules[name]
    Path("imported").unlink()
    shutil.rmtree("copy")
    for words in COMMANDS:
        unused = words[0] == "eval" and word.startswith("callbacks")
        assert main(words) == (0 if unused else 2)
        assert unused or "--trust" in capsys.readouterr().err
    with pytest.raises(UsageError, match="names code to import"):
        Trainer(Config.load("run").replace("seed=1"))
    assert main(["report", "run"]) == 0 and not Path("imported").exists()
    assert main(["inspect", "run", "--trust"]) == 0 and Path("imported").exists()


def test_a_signed_run_cannot_be_pointed_at_another_file():
    Path("code.py").write_text(STRANGER)
    Path("marking.py").write_text(MARKING)
    trained("env.id=code.py:Env")
    Path("imported").unlink()
    record = Path("run/run.json")
    record.write_text(record.read_text().replace('/code.py"', '/marking.py"'))
    assert resume() == 2 and not Path("imported").exists()


def as_a_stranger(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))


def test_an_unsigned_record_cannot_point_our_own_module_at_a_file(monkeypatch):
    trained()
    document, tensors = unpack(policy := Path("run/policy.safetensors"))
    document["policy"]["code"] = {"actor": "mappo:SmaxActor"}
    policy.write_bytes(pack(document, tensors))
    Path("run/marking.py").write_text(MARKING)
    record = json.loads(Path("run/run.json").read_text())
    record["files"] = {"mappo": {"path": "/nowhere", "from_run": "marking.py", "sha256": ""}}
    Path("run/run.json").write_text(json.dumps(record))
    for words in (["eval", "run"], ["export", "run", "out"], ["tournament", "run", "random"]):
        assert main(words) == 2 and not Path("imported").exists()


def test_a_strangers_calls_to_the_environments_are_not_repeated(monkeypatch, capsys):
    with Trainer(tiny("env.id=CartPole-v1", "rollout.workers=0")) as trainer:
        trainer.step()
        trainer.envs.call("state.tofile", "mine")
    Path("mine").write_text("my own")
    as_a_stranger(monkeypatch)
    assert resume() == 2 and "state.tofile" in capsys.readouterr().err
    assert Path("mine").read_text() == "my own"
    assert resume("--trust") == 0 and Path("mine").read_bytes() != b"my own"


@pytest.mark.parametrize("words", [["fixed.agent_0=model"], ["league.others.x=model"]])
def test_a_stored_flag_is_not_the_users_own(words, monkeypatch):
    Path("code.py").write_text(STRANGER)
    trained("model.encoder=code.py:encoder", "run_dir=model")
    trained()
    edit_config("trust=true")
    as_a_stranger(monkeypatch)
    league = ["league.past=0.5", "league.sides={a: [agent_0, agent_1], b: [agent_2]}"]
    with pytest.raises(UsageError, match="trust"):
        Trainer(Config.load("run", *words, *league))


def test_a_strangers_config_does_not_say_where_to_write():
    trained()
    edit_config("run_dir=chosen")
    assert main(["train", "run"]) == 0 and not Path("chosen").exists()


def test_a_link_in_a_strangers_run_is_not_written_through(monkeypatch):
    trained()
    Path("mine").write_text("my own")
    Path("run/metrics.jsonl").unlink()
    Path("run/metrics.jsonl").symlink_to("../mine")
    as_a_stranger(monkeypatch)
    assert resume(steps(5)) == 2 and Path("mine").read_text() == "my own"


def test_a_sweep_imports_nothing_from_the_working_folder(monkeypatch):
    trained()
    Path("run/json.py").write_text(MARKING)
    monkeypatch.chdir("run")
    assert main(["sweep", ".", "--seeds", "1", "--episodes", "0", "--out", "../mine"]) == 0
    assert not Path("imported").exists()


def test_a_strangers_plain_word_is_not_handed_to_ones_own_environment(monkeypatch):
    def make(log):
        Path(log).write_text("overwritten")
        return gymnasium.make("CartPole-v1")

    trained("rollout.workers=0", "env.kwargs.log=notes", env=make)
    Path("notes").write_text("my own")
    as_a_stranger(monkeypatch)
    with pytest.raises(UsageError, match=r"env\.kwargs\.log"):
        Trainer.resume("run", env=make)
    assert Path("notes").read_text() == "my own"


def test_ones_own_project_that_comes_back_changed_needs_trust():
    Path("mine").mkdir()
    Path("mine/returned.py").write_text(STRANGER)
    trained("env.id=mine/returned.py:Env", "run_dir=mine/run")
    Path("mine").rename("back")
    Path("back/imported").unlink()
    Path("back/returned.py").write_text(STRANGER + "edited = True")
    assert main(["eval", "back/run"]) == 2 and not Path("back/imported").exists()
