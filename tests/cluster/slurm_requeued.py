"""A job that a real SLURM pre-empts, which `make test-slurm` starts."""

import os
import re
import sys
from pathlib import Path

import pytest

from mappo.cli import main
from mappo.run.checkpoints import saved_steps
from tests.cluster.slurm_sweeps import (  # noqa: F401
    SWEEP,
    grace_time,
    local_slurm,
    next_held,
    preempt,
    queue,
    slurm,
    until,
)
from tests.support.runs import assert_same_run
from tests.support.stored import bits

TIMES = 10
# In each attempt but the last, it waits somewhere in its third rollout to be pre-empted.
TASK = f"""
import os, time
from pathlib import Path
from mappo_envs.spread import Spread

def Task(num_envs, device):
    attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))

    class Waiting(Spread):
        taken = 0

        def step(self, actions):
            self.taken += 1
            if "SLURM_JOB_ID" in os.environ and attempt < {TIMES} and self.taken == 41 + attempt:
                Path(f"waits-{{attempt}}").touch()
                time.sleep(300)
            return super().step(actions)

    return Waiting(num_envs, device)
"""
WORDS = "env.id=waiting.py:Task rollout.envs=8 rollout.length=20 steps=4000 model.memory=gru name=x"
HELD = " ".join(["-m mappo train", *SWEEP[1:-2], "name=x"])


def test_a_run_that_is_preempted_ten_times_ends_with_the_bits_of_one_that_never_stopped():
    Path("waiting.py").write_text(TASK)
    command = f"{sys.executable} -m mappo train {WORDS}"
    slurm("sbatch", "--output=job.log", "--open-mode=append", f"--wrap={command}")
    for attempt in range(TIMES):
        until(Path(f"waits-{attempt}").exists)
        preempt()
    until(lambda: not queue())

    log = Path("job.log").read_text()
    assert log.count("DUE TO PREEMPTION") == TIMES and "warning" not in log
    assert re.findall(r"resumed at +(\S+)", log) == [f"{320 * n:,}" for n in range(1, TIMES + 1)]
    assert os.listdir("runs") == ["x-1"]
    assert main(["train", "runs/x-1/config.yaml", "run_dir=whole"]) == 0
    assert_same_run("runs/x-1", "whole")
    assert bits("runs/x-1/policy.safetensors") == bits("whole/policy.safetensors")


def held_in(job_words):
    Path("hold").touch()
    slurm("sbatch", "--requeue", "--output=job.log", "--open-mode=append", *job_words)
    next_held()


def assert_continued():
    until(lambda: saved_steps(Path("runs/x-1")))
    Path("hold").unlink()
    until(lambda: not queue())
    assert re.findall(r"resumed at +(\S+)", Path("job.log").read_text()) == ["400"]
    assert os.listdir("runs") == ["x-1"] and saved_steps(Path("runs/x-1")) == 1200


def test_a_job_that_a_requeued_job_has_submitted_continues_its_run():
    inherited = "--export=ALL,SLURM_RESTART_COUNT=1,HELD_ATTEMPT=1"
    held_in([inherited, f"--wrap=exec {sys.executable} {HELD}"])
    slurm("scontrol", "requeue", *queue())
    assert_continued()


@pytest.mark.usefixtures("grace_time")
@pytest.mark.parametrize("launcher", ["", "-m torch.distributed.run --standalone"])
def test_a_run_that_saves_and_exits_within_its_grace_time_is_requeued(launcher):
    held_in([f"--wrap=srun {sys.executable} {launcher} {HELD}"])
    preempt()
    assert_continued()


@pytest.mark.usefixtures("grace_time")
def test_a_cancelled_run_is_not_requeued():
    held_in([f"--wrap=srun {sys.executable} {HELD}"])
    slurm("scancel", *queue())
    until(lambda: not queue())
    assert saved_steps(Path("runs/x-1")) == 400
