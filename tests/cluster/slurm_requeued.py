"""A job that a real SLURM pre-empts, which `make test-slurm` starts."""

import os
import re
import sys
from pathlib import Path

from mappo.cli import main
from tests.cluster.slurm_sweeps import local_slurm, queue, slurm, until  # noqa: F401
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


def test_a_run_that_is_preempted_ten_times_ends_with_the_bits_of_one_that_never_stopped():
    Path("waiting.py").write_text(TASK)
    command = f"{sys.executable} -m mappo train {WORDS}"
    slurm("sbatch", "--output=job.log", "--open-mode=append", f"--wrap={command}")
    for attempt in range(TIMES):
        until(Path(f"waits-{attempt}").exists)
        slurm("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    until(lambda: not queue())

    log = Path("job.log").read_text()
    assert log.count("DUE TO PREEMPTION") == TIMES and "warning" not in log
    assert re.findall(r"resumed at +(\S+)", log) == [f"{320 * n:,}" for n in range(1, TIMES + 1)]
    assert os.listdir("runs") == ["x-1"]
    assert main(["train", "runs/x-1/config.yaml", "run_dir=whole"]) == 0
    assert_same_run("runs/x-1", "whole")
    assert bits("runs/x-1/policy.safetensors") == bits("whole/policy.safetensors")
