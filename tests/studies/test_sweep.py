"""Real sweeps, of runs that take a few updates."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from mappo.cli import main
from mappo.run import checkpoints
from tests.support.processes import PATIENCE, Process

TASK = """
import os, time
from pathlib import Path
from mappo_envs.spread import Spread

def Task(num_envs, device, fragile=False):
    class Troubled(Spread):
        taken = 0

        def step(self, actions):
            self.taken += 1
            if self.taken == 30 and fragile and Path("break").exists():
                raise ValueError("an accident")
            if self.taken == 30 and Path("wait").exists():
                Path("pids.partial").write_text(f"{os.getppid()} {os.getpid()}")
                Path("pids.partial").rename("pids")
                time.sleep(600)
            return super().step(actions)

    return Troubled(num_envs, device)
"""
SWEEP = (
    *("sweep", "env.id=task.py:Task", "rollout.envs=2", "rollout.length=25", "steps=150"),
    *("model.hidden=[8]", "device=cpu", "--seeds", "1", "--episodes", "2", "--out", "out"),
)


@pytest.fixture(autouse=True)
def task(scratch_folder):
    Path("task.py").write_text(TASK)


def sweep(*words):
    return Process(main, [*SWEEP, *words])


def steps(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["env_steps"] for line in lines]


def files(run, *names):
    return [(Path(run, name).stat().st_mtime_ns, Path(run, name).read_bytes()) for name in names]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it hung"
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failed_run_spares_the_others_and_a_rerun_does_only_what_is_missing():
    grid = ("--grid", "env.kwargs.fragile=true,false", "--jobs", "1")
    fragile, sound = (Path(f"out/env.kwargs.fragile-{x}/seed-0") for x in ("true", "false"))
    Path("break").touch()
    ending = sweep(*grid).wait()
    assert ending.code == 1, ending.err
    assert "an accident" in ending.err
    assert f"log: {fragile / 'log.txt'}" in ending.err
    assert "Traceback" in (fragile / "log.txt").read_text()
    assert (steps(fragile), steps(sound)) == ([50], [50, 100, 150])
    document = json.loads((sound / "score.json").read_text())
    score, mode = document["groups"]["agent"], "sampled" if document["sample"] else "greedy"
    assert len(score["returns"]) == 2
    assert f"{mode} agent {score['mean']:.4g}" in ending.out
    assert "report out" in ending.out

    Path("break").unlink()
    before = files(sound, "metrics.jsonl", "score.json", "log.txt")
    ending = sweep(*grid).wait()
    assert ending.code == 0, ending.err
    assert "1 to train, 1 already done" in ending.out
    assert steps(fragile) == [50, 100, 150]
    assert "an accident" in (fragile / "log.txt").read_text()
    assert files(sound, "metrics.jsonl", "score.json", "log.txt") == before


def interrupted(number):
    """Signal the sweep while its run is in its second rollout."""
    Path("wait").touch()
    process = sweep()
    until(Path("pids").exists)
    parent, child = map(int, Path("pids").read_text().split())
    os.kill(parent, number)
    return process.wait(), child


def test_an_interrupted_sweep_saves_resumes_and_rescores():
    ending, child = interrupted(signal.SIGINT)
    assert (ending.code, gone(child)) == (130, True), ending.err
    assert "Run the same command again" in ending.err
    assert checkpoints.saved_steps(Path("out/seed-0")) == 50

    Path("wait").unlink()
    first = Path("out/seed-0/metrics.jsonl").read_text()
    assert sweep().wait().code == 0
    assert Path("out/seed-0/metrics.jsonl").read_text().startswith(first)
    assert steps("out/seed-0") == [50, 100, 150]

    before = files("out/seed-0", "metrics.jsonl", "policy.safetensors")
    ending = sweep("--eval", "env.id=mappo/spread", "fixed.agent_2=random").wait()
    assert ending.code == 0, ending.err
    score = json.loads(Path("out/seed-0/score.json").read_text())
    assert (score["env"], score["groups"]["agent_2"]["player"]) == ("mappo/spread", "random")
    assert "2 episodes with env.id=mappo/spread" in ending.out
    assert files("out/seed-0", "metrics.jsonl", "policy.safetensors") == before


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_run_outlives_its_sweep(number, code):
    ending, child = interrupted(number)
    assert ending.code == code
    until(lambda: gone(child))
    assert checkpoints.saved_steps(Path("out/seed-0")) == 50
