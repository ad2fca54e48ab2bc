"""Sweeps on a real SLURM, which `make test-slurm` starts."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from mappo.cli import main
from mappo.run import checkpoints
from tests.support.processes import PATIENCE, Process

# While there is a file `hold`, a new job waits in its third rollout, and says who it is.
TASK = """
import os, time
from pathlib import Path
from mappo_envs.spread import Spread

def Task(num_envs, device, pause=0.0):
    class Held(Spread):
        taken = 0

        def step(self, actions):
            self.taken += 1
            time.sleep(pause)
            is_held = os.getenv("SLURM_RESTART_COUNT") == os.getenv("HELD_ATTEMPT")
            if self.taken == 60 and is_held and Path("hold").exists():
                job = "_".join(os.getenv(f"SLURM_ARRAY_{x}_ID", "") for x in ("JOB", "TASK"))
                Path(f"held-{job}-{os.getpid()}").touch()
                while Path("hold").exists():
                    time.sleep(0.05)
            return super().step(actions)

    return Held(num_envs, device)
"""
SWEEP = (
    *("sweep", "env.id=task.py:Task", "rollout.envs=8", "rollout.length=25", "steps=1200"),
    *("model.hidden=[16]", "replay=off", "--episodes", "8"),
)


@pytest.fixture(autouse=True)
def local_slurm(scratch_folder):
    """These tests cancel jobs, so they run only on the SLURM that the project's script starts."""
    config = Path(os.environ.get("SLURM_CONF", os.devnull)).read_text()
    if "SlurmctldHost=localhost(127.0.0.1)" not in config:
        pytest.skip("needs scripts/local_slurm.py")
    Path("task.py").write_text(TASK)
    yield
    for job in queue():
        slurm("scancel", job)
    until(lambda: not queue())


@pytest.fixture
def grace_time(local_slurm):
    slurm("scontrol", "update", "PartitionName=main", "GraceTime=600")
    yield
    slurm("scontrol", "update", "PartitionName=main", "GraceTime=0")


def preempt():
    slurm("sbatch", "--partition=urgent", "--exclusive", f"--output={os.devnull}", "--wrap=true")


def slurm(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def queue():
    return slurm("squeue", "--array", "--noheader", "--format=%i").split()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it hung"
        time.sleep(0.1)


def next_held():
    """The job and the process of a run that waits."""
    until(lambda: any(Path().glob("held-*")))
    marker = min(Path().glob("held-*"))
    marker.unlink()
    _, job, pid = marker.name.split("-")
    return job, int(pid)


def noted_main(words):
    Path("sweep.pid").write_text(str(os.getpid()))
    return main(words)


def sweep(*words, out="out"):
    return Process(noted_main, [*SWEEP, "--out", out, *words])


def leave(process, number):
    os.kill(int(Path("sweep.pid").read_text()), number)
    return process.wait()


def table(text):
    """Without the times."""
    rows = text[text.index("\n\n") : text.index("Saved in")]
    return re.sub(r"\d+:\d\d", "", rows).split()


def results(out):
    found = {}
    for file in sorted(Path(out).rglob("policy.safetensors")):
        weights = {name: x.tolist() for name, x in load_file(file).items()}
        returns = json.loads((file.parent / "score.json").read_text())["groups"]["agent"]["returns"]
        found[file.relative_to(out)] = weights, returns
    return found


def test_twelve_runs_with_three_jobs_killed_give_the_table_of_one_machine():
    words = ("--seeds", "4", "--grid", "ppo.lr=1e-3,3e-3,1e-2")
    Path("hold").touch()
    process = sweep(*words, "--slurm", "mem_gb=2", "slurm_partition=main", "timeout_min=30")
    slurm("scancel", next_held()[0])
    os.kill(next_held()[1], signal.SIGKILL)
    running = [next_held()[1], next_held()[1]]
    slurm("sbatch", "--partition=urgent", f"--output={os.devnull}", "--wrap=true")
    until(lambda: not all(map(psutil.pid_exists, running)))
    Path("hold").unlink()
    first = process.wait()
    assert first.code == 1, first.err
    assert first.out.count("requeued ") == 1
    assert "2 runs failed" in first.err
    assert "as CANCELLED" in first.err
    assert "it was killed by signal 9" in first.err

    second = sweep(*words, "--slurm").wait()
    assert second.code == 0, second.err
    assert "2 to train, 10 already done" in second.out
    logs = [log.read_text() for log in Path("out").rglob("log.txt")]
    assert sum(bool(re.search("resumed at +400 steps", log)) for log in logs) == 2  # which saved

    here = sweep(*words, out="here").wait()
    assert here.code == 0, here.err
    print(first.out, first.err, second.out, here.out)
    assert table(second.out) == table(here.out)
    assert len(results("out")) == 12
    assert results("out") == results("here")


def test_the_same_command_picks_up_what_is_queued_or_running():
    Path("hold").touch()
    process = sweep("--seeds", "2", "--jobs", "1", "--slurm")
    next_held()
    ending, jobs = leave(process, signal.SIGINT), queue()
    assert (ending.code, len(jobs)) == (130, 2), ending.err
    cancel = f"scancel {jobs[0].partition('_')[0]}"
    assert cancel in ending.err

    ending = sweep("--seeds", "2").wait()
    assert (ending.code, cancel in ending.err) == (2, True), ending.err

    # One more seed, and a scoring that the jobs in the queue have not heard of.
    process = sweep("--seeds", "3", "--episodes", "3", "--slurm")
    until(lambda: len(queue()) == 3)
    Path("hold").unlink()
    ending = process.wait()
    assert ending.code == 0, ending.err
    assert "1 submitted, 2 already there" in ending.out
    assert [len(returns) for _, returns in results("out").values()] == [3, 3, 3]
    assert not any("resumed" in log.read_text() for log in Path("out").rglob("log.txt"))


def test_a_run_that_outlasts_its_allocation_is_requeued_with_nobody_watching():
    words = ("env.kwargs.pause=0.2", "--seeds", "1")
    process = sweep(*words, "--slurm", "timeout_min=1", "signal_delay_s=30")
    until(Path("out/seed-0/log.txt").exists)
    leave(process, signal.SIGKILL)
    until(lambda: not queue())
    assert "Requeued job" in next(Path("out/slurm").rglob("*_log.out")).read_text()
    assert checkpoints.saved_steps(Path("out/seed-0")) == 1200
    assert "1 already done" in sweep(*words, "--slurm").wait().out


@pytest.mark.parametrize(
    ("word", "code", "message"),
    [
        ("partition=other", 2, "invalid partition specified: other"),
        ("partiton=main", 2, "partiton"),
        ("setup=echo no such module >&2; exit 1", 1, "seed=0: no such module"),
        ("python=sh -c 'echo no container; exit 1'", 1, "seed=0: no container"),
    ],
)
def test_what_slurm_objects_to_is_passed_on(word, code, message):
    ending = sweep("--seeds", "1", "--slurm", word).wait()
    assert (ending.code, message in ending.err) == (code, True), ending.err
    assert "Traceback" not in ending.err


def test_a_sweep_that_is_itself_a_job_gives_its_runs_their_own_resources():
    words = [*SWEEP, "--out", "out", "--seeds", "1", "--slurm"]
    slurm("srun", "--cpus-per-task=1", "--mem=8G", sys.executable, "-m", "mappo", *words)
    assert "cpu, 1 thread" in Path("out/seed-0/log.txt").read_text()


@pytest.mark.usefixtures("grace_time")
def test_a_job_is_requeued_from_its_grace_time_while_it_starts_and_while_it_trains(monkeypatch):
    monkeypatch.setenv("HELD_ATTEMPT", "1")
    Path("hold").touch()
    process = sweep("--seeds", "1", "--slurm")
    until(Path("out/seed-0/log.txt").exists)
    preempt()
    next_held()
    preempt()
    ending = process.wait()
    assert ending.code == 0, ending.err
    assert re.search("resumed at +400 steps", Path("out/seed-0/log.txt").read_text())


def test_a_new_sweep_is_refused_where_a_deleted_one_still_has_jobs():
    process = sweep("--seeds", "1", "--slurm", "additional_parameters.begin=now+600")
    until(queue)
    leave(process, signal.SIGINT)
    shutil.rmtree("out")
    jobs, ending = queue(), sweep("--seeds", "1", "--slurm").wait()
    assert (ending.code, queue()) == (2, jobs), ending.err
    assert f"scancel {jobs[0].partition('_')[0]}" in ending.err
