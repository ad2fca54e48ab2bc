"""A run ends at `steps` or at `max_seconds`, and its schedules end with it."""

import json
from pathlib import Path

import pytest

from mappo import Config, Trainer
from mappo.run.record import RunRecord
from tests.support.runs import logged, newest, resume, train
from tests.support.stored import rows
from tests.support.trainers import UPDATE, steps, tiny, trained

QUICK = ("cpu_tapes=false", "eval.sample=true", "ppo.lr=1", "ppo.lr_final=1e-9")


@pytest.fixture
def slow(monkeypatch):
    """A callback that takes a second of a clock which otherwise all but stands still."""
    now = [0.0]

    def clock():
        now[0] += 1e-9
        return now[0]

    def slow(*_):
        now[0] += 1

    for module in ("trainer", "training.assembly"):
        monkeypatch.setattr(f"mappo.{module}.perf_counter", clock)
    return slow


def rates(run="run"):
    return pytest.approx([row["lr"] for row in rows(run)], abs=1e-6)


def test_max_seconds_ends_a_run_and_its_schedules_also_over_a_resume(slow):
    with Trainer(tiny(*QUICK, "steps=1e9", "max_seconds=4"), callbacks=[slow]) as trainer:
        trainer.step(), trainer.step()
    Trainer.resume("run", callbacks=[slow]).train(progress=False)
    assert rates() == [1, 1, 0.75, 0.75, 0.5, 0.25]  # an update counts the time after the last
    assert RunRecord.read(Path("run")).stopped_at == newest().counters.env_steps
    with Trainer.resume("run", callbacks=[slow]) as trainer:
        assert trainer.finished
    with Trainer.resume("run", "max_seconds=8", callbacks=[slow]) as trainer:
        assert trainer.step()["lr"] == pytest.approx(0.5)


def test_max_seconds_counts_the_body_of_a_scripts_loop(slow):
    for _ in Trainer(tiny(*QUICK, steps(9), "max_seconds=2")):
        slow()
    assert logged() == [1, 2, 3]


def test_steps_end_the_schedules_if_they_come_first(slow):
    trained(*QUICK, "max_seconds=100", callbacks=[slow])
    assert rates() == [1, 0.75, 0.5, 0.25] and not RunRecord.read(Path("run")).stopped_at


def test_the_command_says_that_the_time_is_up(capsys):
    assert train(*QUICK, "steps=1e9", "max_seconds=1e-3") == 0 and logged() == [1]
    out = capsys.readouterr().out
    assert "used up max_seconds=0.001" in out and "max_seconds=0.002" in out


def test_a_league_takes_its_snapshots_over_the_time_that_there_is(slow):
    tag = ("env.id=mappo/tag", "env.kwargs.max_cycles=3", "league.past=0.5")
    trained(*QUICK, *tag, "steps=1e9", "max_seconds=4", callbacks=[slow])
    assert rows()[-1]["league/snapshots"] >= 4


@pytest.mark.parametrize("how", ["resume", "continue", "older", "repeated"])
def test_an_extended_run_learns_at_the_rate_of_one_that_was_that_long(how):
    assert train(*QUICK, steps(2), "run_dir=first" if how == "repeated" else "run_dir=run") == 0
    if how == "repeated":
        Trainer(Config.load("first/config.yaml", "run_dir=run")).train(progress=False)
    if how == "older":
        entries = json.loads(Path("run/run.json").read_text())
        Path("run/run.json").write_text(json.dumps(entries | {"asked": None}))
    assert (train(*QUICK, "--continue") if how == "continue" else resume(steps(4))) == 0
    assert resume(steps(5)) == 0
    assert rates() == [1, 0.5, 0.5, 0.25, 0.2]
    settings = RunRecord.read(Path("run")).settings()  # by which a report keeps it from such a run
    assert settings["resumed.schedule_steps"] == "56 until 56 steps, 112 until 112 steps"


def test_a_horizon_that_was_given_stays_until_another_is():
    assert train(*QUICK, steps(2), f"schedule_steps={2 * UPDATE}") == resume(steps(3)) == 0
    assert resume(steps(4), f"schedule_steps={6 * UPDATE}") == 0
    assert rates() == [1, 0.5, 0, 0.5]


def test_a_longer_repeat_of_a_run_has_longer_schedules():
    trained(*QUICK, steps(1))
    assert Config.load("run", steps(9)).schedule_steps is None
    assert Config.load("run").schedule_steps == UPDATE
