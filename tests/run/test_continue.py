"""The same command continues its run: with `--continue`, or in a job that is started again."""

import json
import shutil
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import pytest

from mappo import Callback, Config, MappoWarning, Trainer, UsageError
from mappo.cli import main
from tests.support.runs import ENVS, FAULTY, assert_same_run, logged, newest, saved
from tests.support.trainers import TINY, UPDATE, steps

PLAIN = (*TINY, "cpu_tapes=false", "eval.sample=true")
ANYWHERE = (*PLAIN, "run_dir=null", "seed=auto", "name=x")


def train(*words):
    return main(["train", *words])


def begun(*words, updates=2, callbacks=(), **code):
    """The name of the run's folder, and the updates that it had before these."""
    config, left = Config.load(*ANYWHERE, steps(100), *words), iter(range(updates))

    def preempt(trainer, metrics):
        if next(left, None) is None:
            raise InterruptedError

    with Trainer(config, callbacks=chain(callbacks, [preempt]), **code) as trainer:
        found = trainer.run_dir.name, trainer.counters.updates
        if updates:
            with pytest.raises(InterruptedError):
                trainer.train(progress=False)
        return found


def files(run):
    return {x: x.stat().st_mtime_ns for x in Path(run).rglob("*.*") if x.name[0] != "."}


@pytest.fixture
def job(monkeypatch):
    """Sets the variables of an attempt as SLURM does."""

    def enter(requeues=0, number=7, start=1000, **more):
        variables = {"JOB_ID": number, "JOB_START_TIME": start + requeues, "PROCID": 0} | more
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(requeues))
        if not requeues:
            monkeypatch.delenv("SLURM_RESTART_COUNT")

    return enter


class Bonus(Callback):
    def __init__(self, weight):
        self.weight = weight


def test_continue_starts_a_run_goes_on_with_it_and_leaves_it_alone_once_it_is_done(
    monkeypatch, capsys
):
    words = (*PLAIN, FAULTY, "seed=auto", "groups=separate", "--continue")
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "SIGUSR2:17")
        assert train(*words) == 140 and saved() == [2]
    assert train(*words) == 0 and train(*words) == 0
    assert "already has its 112 steps" in capsys.readouterr().out
    assert train("run/config.yaml", "run_dir=whole") == 0
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("first", "then", "key"),
    [
        ([], ["ppo.lr=0.1"], "ppo.lr"),
        (["ppo.entropy=0.1"], [], "ppo.entropy"),
        (["groups=separate"], [], "groups"),
        (["env.kwargs.N=2"], [], "env.kwargs.N"),
        ([], ["seed=4"], "seed"),
    ],
)
def test_another_experiment_is_not_continued(first, then, key, capsys):
    with Trainer(Config.load(*PLAIN, *first)) as trainer:
        trainer.step()
    assert train(*PLAIN, *then, "--continue") == 2
    assert f"cannot change {key}" in capsys.readouterr().err and logged() == [1]


def test_continue_may_change_what_a_resume_may():
    assert train(*PLAIN, "--continue") == 0
    assert train(*PLAIN, steps(6), "checkpoint.keep=2", "--continue") == 0
    assert saved() == [4, 6]


def test_continue_needs_a_folder(capsys):
    assert train(*ANYWHERE, "--continue") == 2
    assert "run_dir=DIR" in capsys.readouterr().err and not Path("runs").exists()


def test_a_run_that_does_not_record_its_command_is_continued_too():
    begun("run_dir=run")
    entries = json.loads(Path("run/run.json").read_text())
    del entries["asked"]
    Path("run/run.json").write_text(json.dumps(entries))
    assert begun("run_dir=run", continue_run=True) == ("run", 2)


def test_code_that_the_command_names_needs_no_signature(monkeypatch, tmp_path):
    begun(FAULTY, "run_dir=run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a new container"))
    assert begun(FAULTY, "run_dir=run", continue_run=True) == ("run", 2)


def test_what_a_strangers_run_says_was_asked_for_chooses_no_code(monkeypatch, tmp_path):
    begun(FAULTY, "run_dir=run")
    entries = json.loads(Path("run/run.json").read_text())
    entries["asked"]["env.id"] = "mappo/spread"
    Path("run/run.json").write_text(json.dumps(entries))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(UsageError, match=f"{ENVS}.*--trust"):
        begun("run_dir=run", continue_run=True)


def test_an_opponent_stays_what_it_was():
    words = ("groups=separate", "rollout.envs=2")
    begun(*words, "run_dir=other", updates=1)
    begun(*words, "fixed.agent_0=other", "run_dir=run", updates=1)
    shutil.rmtree("other")
    assert begun(*words, "fixed.agent_0=other", "run_dir=run", continue_run=True) == ("run", 1)


def test_a_requeued_job_ends_in_one_folder_with_the_bits_of_one_that_never_stopped(
    job, monkeypatch
):
    monkeypatch.setenv("FAULT", "SIGTERM:10")
    for requeues, code in enumerate([143, 143, 143, 0, 0]):
        job(requeues)
        assert train(*ANYWHERE, FAULTY) == code
    assert [x.name for x in Path("runs").iterdir()] == ["x-1"]
    monkeypatch.delenv("FAULT")
    assert train("runs/x-1/config.yaml", "run_dir=whole") == 0
    assert_same_run("runs/x-1", "whole")


def test_each_command_of_a_script_finds_its_own_run_though_they_are_equal(job):
    job()
    assert [begun(updates=n) for n in (1, 2)] == [("x-1", 0), ("x-2", 0)]
    job(1)
    assert [begun(updates=0) for _ in range(3)] == [("x-1", 1), ("x-2", 2), ("x-3", 0)]


def test_equal_commands_that_start_together_are_told_apart_by_their_variables(job, monkeypatch):
    for requeues, maps in enumerate(["ab", "ba"]):
        job(requeues)
        for name in maps:
            monkeypatch.setenv("MAP", name)
            assert begun(updates=0)[0] == {"a": "x-1", "b": "x-2"}[name]


def test_a_variable_that_has_changed_is_named(job, monkeypatch):
    job()
    begun(updates=0)
    job(1)
    monkeypatch.setenv("MAP", "b")
    with pytest.warns(MappoWarning, match="environment variables have changed: 'MAP'\\."):
        assert begun(updates=0)[0] == "x-1"


@pytest.mark.parametrize(
    "other", [{"number": 8}, {"ARRAY_TASK_ID": 2}, {"PROCID": 1}, {"CLUSTER_NAME": "b"}]
)
def test_no_job_takes_the_run_of_another(job, other):
    array = {"ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 1} if "ARRAY_TASK_ID" in other else {}
    job(**array)
    begun(updates=0)
    job(1, **array | other)
    assert begun(updates=0) == ("x-2", 0)


def test_a_job_number_that_is_used_again_means_the_new_job(job):
    job(start=1000)
    begun(updates=1)
    job(start=5000)
    assert begun() == ("x-2", 0)
    for requeues in (1, 2):
        job(requeues, start=5000)
        assert begun(updates=0) == ("x-2", 2)


def test_a_changed_command_starts_a_run_of_its_own_and_says_so(job, monkeypatch):
    job()
    begun(callbacks=[Bonus(1)], updates=1)
    job(1)
    for number, (words, weight) in enumerate([([steps(200)], 1), ([], 2)], 2):
        with pytest.warns(MappoWarning, match="other commands began 'runs/x-1'"):
            assert begun(*words, callbacks=[Bonus(weight)], updates=0) == (f"x-{number}", 0)
    with monkeypatch.context() as patch, pytest.warns(MappoWarning, match="other commands"):
        patch.setattr("sys.argv", ["train.py", "--hard"])
        assert begun(callbacks=[Bonus(1)], updates=0) == ("x-4", 0)
    assert begun(callbacks=[Bonus(1)], updates=0, continue_run=False) == ("x-5", 0)
    assert begun("replay=off", callbacks=iter([Bonus(1)]), updates=0) == ("x-1", 1)


def test_a_requeued_job_does_not_take_a_folder_that_it_was_refused(job):
    begun("run_dir=run")
    job(1)
    with pytest.raises(UsageError, match="already holds a run"):
        begun("run_dir=run")


def test_a_copy_of_the_run_is_left_alone(job):
    job()
    begun()
    shutil.copytree("runs/x-1", "runs/backup")
    job(1)
    assert [begun(updates=0) for _ in range(2)] == [("x-1", 2), ("x-2", 0)]


def test_a_job_that_was_killed_before_its_first_checkpoint_starts_over_in_its_folder(job):
    job()
    begun()
    weights = newest("runs/x-1").shared
    shutil.rmtree("runs/x-1/checkpoints")
    Path("runs/x-1/policy.safetensors").unlink()
    job(1)
    assert begun() == ("x-1", 0) and logged("runs/x-1") == [1, 2]
    again = newest("runs/x-1")
    assert again.counters.env_steps == 2 * UPDATE
    assert all(x.equal(weights[name]) for name, x in again.shared.items())


def test_a_run_that_its_script_has_stopped_stays_finished(job):
    for requeues in range(3):
        job(requeues)
        told = pytest.warns(MappoWarning, match="has finished run") if requeues else nullcontext()
        with told, Trainer(Config.load(*PLAIN)) as trainer:
            for _ in trainer:
                trainer.stop()
    assert logged() == [1]


class Ends(Callback):
    def on_start(self, trainer):
        print("on_start")

    def on_update(self, trainer, metrics):
        self.updates = trainer.counters.updates

    def on_end(self, trainer):
        print("on_end")
        if Path("fail").exists():
            raise InterruptedError


def test_a_run_is_left_as_it_is_once_on_end_has_returned(capsys):
    def script():
        trainer = Trainer(Config.load(*PLAIN, steps(1)), callbacks=Ends(), continue_run=True)
        trainer.train(progress=False)
        return trainer.callbacks["Ends"].updates, capsys.readouterr().out.split()

    Path("fail").touch()
    with pytest.raises(InterruptedError):
        script()
    Path("fail").unlink()
    assert script() == (1, ["on_start", "on_end"] * 2)
    before = files("run")
    assert script() == (1, []) and files("run") == before
    assert train(*PLAIN, steps(1), "callbacks.more.id=mappo:Callback", "--continue") == 2
    assert "has finished" in capsys.readouterr().err and files("run") == before


def test_the_first_phase_of_a_script_leaves_its_second_to_go_on():
    def script(updates):
        Trainer(Config.load(*PLAIN, steps(1)), continue_run=True).train(progress=False)
        assert Config.load("run").steps == (4 if logged()[1:] else 1) * UPDATE
        with Trainer.resume("run", steps(4)) as trainer:
            for _ in range(updates):
                trainer.step()

    script(1)
    script(2)
    assert logged() == [1, 2, 3, 4]


def scale(trainer):
    trainer.networks.players["agent"].actor.head.weight.data.mul_(0.5)
    trainer.save()


def set_ratio(trainer):
    trainer.envs.set_attr("_local_ratio", 0.9)


@pytest.mark.parametrize("take_part", [scale, set_ratio, Trainer.step, lambda x: next(iter(x))])
def test_a_script_that_takes_part_in_a_run_with_no_name_starts_anew(job, take_part):
    job()
    with Trainer(Config.load(*ANYWHERE)) as trainer:
        assert trainer.run_dir.name == "x-1"
        take_part(trainer)
    job(1)
    with pytest.warns(MappoWarning, match="give each of the script's runs a run_dir"):
        trainer = Trainer(Config.load(*ANYWHERE))
    with trainer:
        assert (trainer.run_dir.name, trainer.env_steps) == ("x-2", 0)


def test_a_finished_run_is_handed_back_only_where_a_new_one_would_repeat_it(job):
    seeded, unseeded = (Config.load(*ANYWHERE, steps(1), f"seed={x}") for x in (1, "auto"))
    job()
    for config in (seeded, unseeded):
        Trainer(config).train(progress=False)
    job(1)
    with pytest.warns(MappoWarning, match="leaves 'runs/x-2'"), Trainer(unseeded) as trainer:
        assert not trainer.env_steps
    with pytest.warns(MappoWarning, match="has finished runs/x-1"):
        trainer = Trainer(seeded)
    with pytest.raises(UsageError, match="continue_run=False"):  # as it was never changed by hand
        scale(trainer)


def test_a_scripts_curriculum_stays_at_its_level():
    def script(updates):
        with Trainer(Config.load(*PLAIN), continue_run=True) as trainer:
            trainer.envs.set_attr("_local_ratio", 0.1)
            trainer.envs.set_attr("_local_ratio", 0.2)
            level = trainer.envs.get_attr("_local_ratio")
            for _ in range(updates):
                trainer.step()
                trainer.envs.set_attr("_local_ratio", 0.7)
            return level

    assert (script(1), script(0)) == ((0.2,), (0.7,))


class Curriculum(Callback):
    def on_update(self, trainer, metrics):
        trainer.envs.set_attr("_local_ratio", trainer.counters.updates / 10)


@pytest.mark.parametrize("started", [False, True])
def test_what_a_script_does_before_it_trains_is_not_done_to_its_trained_run(started):
    def script(folder, updates):
        config = Config.load(*PLAIN, f"run_dir={folder}")
        with Trainer(config, callbacks=Curriculum(), continue_run=True) as trainer:
            assert not started or trainer.run_dir.is_dir()
            trainer.envs.set_attr("_local_ratio", 0.9)
            trainer.networks.players["agent"].actor.head.weight.data.fill_(0.1)
            for _ in range(updates):
                trainer.step()
        return json.loads(Path(folder, "run.json").read_text())["in_code"]

    assert script("run", 2) == script("whole", 4)
    with pytest.warns(MappoWarning, match="is taken back"):
        assert script("run", 2) == json.loads(Path("whole/run.json").read_text())["in_code"]
    assert_same_run("run", "whole")
