"""What `--slurm` can be held to without a SLURM. `make test-slurm` has the rest."""

import os
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from mappo.cli import main
from mappo.studies.child import Order
from mappo.studies.slurm import watch
from mappo.studies.slurm.task import Task
from tests.support.slurm import in_job, stand_in

# Its import closes all log handlers, and with them a stream that a running test may have captured.
pytest.importorskip("submitit")

SWEEP = ("sweep", "spread", "--seeds", "2", "--out", "out")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there is no sbatch here"),
        (["spread"], "takes key=value"),
        (["timeout_min=1:00:00"], "timeout_min must be a whole number"),
        (["time=02:00:00"], "time or timeout_min must be a whole number of minutes"),
        (["python="], "python must be the command"),
        (["slurm_time=1"], "leaves no time to train"),
        (["mem_gb=4G"], "mem_gb must be a number"),
        (["tasks_per_node=2"], "one task on one node"),
        (["additional_parameters=gpus"], "additional_parameters.NAME=VALUE"),
        (["--out", "50%"], "reads the %"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(words, message, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main([*SWEEP, "--slurm", *words]) == 2
    assert message in capsys.readouterr().err
    assert not os.listdir()


def test_a_sweep_is_refused_on_windows(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        assert main(["sweep", "--help"]) == 0  # which imports the command
        patch.setattr(sys, "platform", "win32")
        assert main(SWEEP) == 2
    assert "WSL" in capsys.readouterr().err
    assert not os.listdir()


def test_a_job_is_requeued_for_as_long_as_its_run_gets_further():
    task = Task(Order(".", "", {}, None, {}), "auto")
    for steps in (100, 100, 100, 200, 300, 400, 500, 500, 500):
        Path("metrics.jsonl").write_text(f'{{"env_steps": {steps}, "seconds": 1}}\n')
        task = task.checkpoint().function
    with pytest.raises(SystemExit, match="no further in 3 allocations"):
        task.checkpoint()


@pytest.mark.parametrize("status", [{"state": "COMPLETING"}, {"preempted": "2027-01-02T12:00:00"}])
def test_preemptions_during_the_start_do_not_count_against_a_run(status, monkeypatch):
    in_job(monkeypatch, **status)
    task = Task(Order(".", "", {}, None, {}), "auto")
    for _ in range(4):
        task = task.checkpoint().function
    assert task.idle == 0


@pytest.mark.parametrize(("hidden_seconds", "failures"), [(50, 0), (500, 1)])
def test_results_that_a_file_cache_hides_for_a_while_are_no_failure(
    hidden_seconds, failures, monkeypatch
):
    array, clock = Path("out/slurm/array").absolute(), [0.0]
    array.mkdir(parents=True)
    (array / "runs.json").write_text('["seed-0"]')
    monkeypatch.setattr(watch, "monotonic", lambda: sum(clock))
    monkeypatch.setattr(watch, "sleep", lambda _: clock.append(20.0))
    job = Mock(folder=Path("out/seed-0"))
    job.left = lambda: job if sum(clock) < hidden_seconds else None
    stand_in(monkeypatch, "squeue", f"7_0|RUNNING|None|{array}/script.sh")
    watching = watch.Watch(Path("out"), [job], {})
    stand_in(monkeypatch, "squeue", "")
    assert len(watching.until_ended(Mock())) == failures
