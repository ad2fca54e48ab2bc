"""What a process makes of its launcher. A shell that sets torchrun's variables stands in for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mappo.system.attempts import Attempt
from mappo.system.cpus import cpu_allowance
from tests.support.processes import PATIENCE

ROOT = Path(__file__).parents[2]
SETS = "TORCHELASTIC_RUN_ID=none LOCAL_WORLD_SIZE=2 OMP_NUM_THREADS=1"
WORKER = """
import time
from mappo.system import cpus, signals, torchrun

with signals.sigterm_raises(), torchrun.ending_with_launcher():
    try:
        print(cpus.is_torchruns("1"), flush=True)
        time.sleep(300)
    except signals.Terminated:
        print("saved")
"""


@pytest.mark.parametrize(("own", "said"), [({}, "True"), ({"OMP_NUM_THREADS": "1"}, "False")])
def test_a_worker_knows_who_set_its_threads_and_ends_with_its_launcher(own, said):
    Path("worker.py").write_text(WORKER)
    script = f"{SETS} sh -c '{sys.executable} worker.py; true'; true"
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)} | own
    with subprocess.Popen(["sh", "-c", script], env=variables, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline().decode().strip() == said
        assert len(psutil.Process(launcher.pid).children(recursive=True)) == 2
        launcher.kill()
        assert launcher.communicate(timeout=PATIENCE)[0].strip() == b"saved"


def test_a_job_keeps_to_the_cpus_that_slurm_has_granted(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr("mappo.system.cpus.cpu_quotas", list)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert cpu_allowance() == 3


# It prints who it is, and so does a command that it starts in a session of its own.
NAMED = """
import json, subprocess, sys
from mappo.system import torchrun

print(json.dumps(torchrun.own_worker()), flush=True)
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], start_new_session=True)
"""


def test_only_a_new_worker_in_the_same_place_is_a_restart():
    def worker(local_rank):
        variables = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": str(local_rank)}
        said = subprocess.check_output(
            [sys.executable, "named.py"],
            env=variables | {"PYTHONPATH": str(ROOT)},
            start_new_session=True,
        )
        return [Attempt(None, 0, None, json.loads(line), 0) for line in said.splitlines()]

    Path("named.py").write_text(NAMED)
    (first, its_child), (sibling, _), (again, _) = map(worker, (0, 1, 0))
    assert not its_child.restarts(first) and not sibling.restarts(first)
    assert again.restarts(first) and again.restarts(its_child) and not again.restarts(sibling)
