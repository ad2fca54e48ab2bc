"""What `--slurm` can be held to without a SLURM. `make test-slurm` has the rest."""

import os
import sys
from pathlib import Path

import pytest

from mappo.cli import main
from mappo.studies.child import Order
from mappo.studies.slurm.task import Task

SWEEP = ("sweep", "spread", "--seeds", "2", "--out", "out")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there is no sbatch here"),
        (["spread"], "takes key=value"),
        (["timeout_min=1:00:00"], "timeout_min must be a whole number"),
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
