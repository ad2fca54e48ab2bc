"""A resume and an evaluation meet the config, the files and the opponents that the run had."""

import json
import os
import shutil
import warnings
from pathlib import Path

import pytest

import mappo
from mappo import Config, MappoWarning, Trainer, UsageError
from mappo.cli import main
from mappo.run.trust import allow_model
from mappo_envs import Recall
from tests.support.processes import Process
from tests.support.runs import assert_same_run, newest, resume
from tests.support.stored import contents
from tests.support.trainers import TINY, UPDATE, steps, trained

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")
OWN = ("ppo.lr=0.02", "ppo.gamma=0.5", "model.activation=tanh", f"schedule_steps={4 * UPDATE}")
TASK = """
from mappo_envs import Spread
from settings import PAY

class Env(Spread):
    def _advance(self, actions):
        super()._advance(actions)
        self.reward["agent"].fill_({times} * PAY)
"""


@pytest.mark.parametrize("kept", [0, 0.31, 0.5, "lines", "one line", None])
def test_a_config_that_lost_lines_is_named_and_made_whole_from_the_checkpoint(kept):
    trained(*OWN, "run_dir=whole")
    trained(*OWN, steps(2))
    file = Path("run/config.yaml")
    text = file.read_text()
    if kept is None:
        file.unlink()
    elif isinstance(kept, str):
        file.write_text(
            text.partition("ppo:")[0] if kept == "lines" else text.replace("  lr: 0.02\n", "")
        )
    else:
        file.write_text(text[: int(kept * len(text))])
    with pytest.warns(
        MappoWarning, match="ppo.lr" if kept == "one line" else "cut short or missing"
    ):
        Trainer.resume("run", steps(4)).train(progress=False)
    assert_same_run("run", "whole")
    assert Config.load("run") == Config.load("whole")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "activation: tanh",
            "activation: relu",
            "model.activation is 'relu' there, but was 'tanh'",
        ),
        (
            "  kwargs: {}\n  reward",
            "  kwargs: {local_ratio: 0}\n  reward",
            "env.kwargs.local_ratio",
        ),
        ("lr: 0.02", "lr: [", "Delete that file"),
    ],
)
def test_an_edited_config_is_refused_and_left_as_it_is(old, new, said, capsys):
    trained(*OWN)
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace(old, new))
    before = contents("run")
    assert resume(steps(5)) == 2 and said in capsys.readouterr().err
    assert contents("run") == before


def test_a_config_may_be_saved_anew_with_more_steps_and_another_name():
    trained(*OWN)
    file = Path("run/config.yaml")
    text = file.read_text().replace("\nsteps:", "\n").replace("steps: 112", "steps: 140", 1)
    text = "# longer\n" + text.replace("name: spread", "name: mine")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Trainer.resume("run").train(progress=False)
    assert newest().counters.updates == 5


def test_a_fixed_opponent_stays_the_same_when_its_run_trains_on_or_is_gone():
    trained("env.id=mappo/tag", "run_dir=prey", "ppo.lr=0.1", "ppo.lr_schedule=constant")
    words = ("env.id=mappo/tag", "fixed.agent=prey", *OWN)
    trained(*words, "run_dir=whole")
    trained(*words, steps(2))
    score = mappo.evaluate("whole", episodes=4).scores["agent"].returns
    assert resume(steps(20), run="prey") == resume(steps(3)) == 0
    assert mappo.evaluate("whole", "fixed.agent=prey", episodes=4).scores["agent"].returns != score
    shutil.move("prey", "stronger")
    Trainer.resume("run", steps(4)).train(progress=False)
    assert_same_run("run", "whole")
    assert mappo.evaluate("whole", episodes=4).scores["agent"].returns == score
    with pytest.warns(MappoWarning, match="fixed.agent was the policy .* is now the policy"):
        Trainer.resume("run", "fixed.agent=stronger", steps(5)).train(progress=False)
    assert "until 112 steps" in newest().identity.in_code["resumed.fixed.agent"]


def project(folder, times=1):
    Path(folder).mkdir()
    Path(folder, "my_env.py").write_text(TASK.format(times=times))
    Path(folder, "settings.py").write_text(f"PAY = {times}\n")


def command_in(folder, *words):
    os.chdir(folder)
    return main(words)


def run_in(folder, *words):
    return Process(command_in, str(Path(folder).resolve()), *map(str, words)).wait()


def paid(folder, run):
    ending = run_in(folder, "eval", Path(run).resolve(), "--json", "--episodes=1")
    assert ending.code == 0, ending.err
    return json.loads(ending.out)["groups"]["agent"]["mean"] / 25, ending.err


@pytest.mark.parametrize("name", ["my_env.py:Env", "my_env:Env"])
def test_a_run_finds_its_own_files_from_any_folder_and_names_those_that_changed(name):
    project("mine")
    project("other", times=10)
    assert run_in("mine", "train", *TINY, f"env.id={name}").code == 0
    assert paid("other", "mine/run") == (1, "")
    assert run_in("other", "train", "--resume", "../mine/run", steps(5)).code == 0
    assert Config.load("mine/run").env.id == name
    assert run_in("other", "sweep", "../mine/run", "--seeds=1", "--episodes=0", "--out=s").code == 0
    assert paid(".", next(Path("other/s").rglob("config.yaml")).parent) == (1, "")

    shutil.move("mine", "moved")
    Path("moved/settings.py").write_text("PAY = 2.0\n")
    pay, said = paid("other", "moved/run")
    assert pay == 2 and "settings.py has changed" in said
    said = run_in(".", "train", "--resume", "moved/run", steps(6)).err
    assert said.count("settings.py has changed") == 1 and "my_env.py" not in said

    Path("moved/my_env.py").unlink()
    ending = run_in("other", "eval", "../moved/run")
    assert ending.code == 2 and "is not the same file" in ending.err


def test_a_run_that_does_not_record_its_files_names_the_one_it_gets_in_another_folder(monkeypatch):
    project("other")
    run = Path("run").resolve()
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/recall", run)
    named = ("env.id", "my_env.py:Env", True)
    monkeypatch.chdir("other")
    with pytest.warns(MappoWarning, match=r"other/my_env\.py is used"), allow_model(run, *named):
        pass
    shutil.move(run, "run")
    with warnings.catch_warnings(action="error"), allow_model(Path("run"), *named):
        pass


def test_an_environment_given_in_code_gets_the_general_defaults_unless_a_preset_is_named():
    def config(source):
        with Trainer(source.replace("rollout.length=2"), env=Recall) as trainer:
            return trainer.config

    plain, named = config(Config.load("steps=1e6")), config(Config.load("spread", "steps=1e6"))
    assert (plain.ppo.gamma, plain.ppo.lr, plain.name) == (0.99, 8e-3, "Recall")
    assert (plain.steps, plain.rollout.length) == (1e6, 2)
    assert (named.ppo.gamma, named.rollout.envs, named.name) == (0.9, 512, "spread")


def test_an_environment_given_in_code_is_asked_for_by_name():
    trained(env=Recall)
    with pytest.raises(UsageError, match=r"was given Recall in code.*env=\.\.\."):
        Trainer.resume("run")


def test_mappo_eval_plays_on_the_runs_evaluation_settings():
    trained("env.kwargs.max_cycles=3", "eval.env.kwargs.max_cycles=5")
    lengths = [mappo.evaluate("run", *x, episodes=1) for x in ([], ["env.kwargs.max_cycles=2"])]
    assert [x.scores["agent"].length for x in lengths] == [5, 2]
