"""Workers: the same results as without them, and nothing left behind whatever happens."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from mappo.adapters.sources import python as source_module
from mappo.errors import RunError, UsageError
from tests.support import small_envs as envs
from tests.support.playing import opened, play, row, run, same, source_of

ROOT = Path(__file__).parents[3]


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [c for c in children if "mappo.adapters.vector.worker" in " ".join(c.cmdline())]


@pytest.mark.parametrize("env", ["mpe/simple_tag-v4", "classic/hanabi-v5", envs.Several])
def test_workers_change_no_number(env):
    alone, pooled = (run(env, 30, envs=3, workers=workers) for workers in (0, 2))
    assert same(alone, pooled)
    assert not workers_of()


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two CPUs to share out",
)
def test_workers_share_out_the_cpus_unless_told_not_to():
    source, ours = source_of(envs.Counting, workers_allowed=True), os.sched_getaffinity(0)

    def cpus_of_workers(**options):
        with closing(source.open(2, 2, state=False, **options)):
            return [os.sched_getaffinity(worker.pid) for worker in workers_of()]

    first, second = cpus_of_workers()
    assert first.isdisjoint(second) and first | second == ours
    assert cpus_of_workers(pin_workers=False) == [ours, ours]


def test_workers_take_local_classes_seed_the_globals_and_import_no_torch():
    class Drawing(envs.Counting):
        def observe(self, agent):
            drawn = random.random() + np.random.rand()
            return envs.number(drawn if agent == "agent_0" else "torch" in sys.modules)

    with opened(lambda: Drawing(), envs=2, workers=2) as batch:
        one, again, other = (play(batch, 2, seed)[1] for seed in (1, 1, 2))
    assert same(one, again) and not same(one, other)
    drawn, has_torch = one[0].view.groups["agent"].observation[..., 0].T
    assert drawn[0] != drawn[1] and not has_torch.any()


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raise", RunError, r"(?s)Environment 1 failed.*small_envs.py.*the seventh step"),
        ("exit", RunError, "environment 1 exited with code 3"),
        ("segfault", RunError, r"(?s)environment 1 was killed by SIGSEGV.*small_envs.py"),
        ("sleep", RunError, r"(?s)Environment 1 has hung.*timeout_seconds.*small_envs.py"),
        ("shape", UsageError, "step 7 of environment 1"),
    ],
)
def test_a_broken_worker_is_named_and_all_are_stopped(how, kind, words):
    def make(config):
        return envs.Breaking(how if config.vector_index == 1 else "none")

    source = source_of(make, workers_allowed=True, timeout_seconds=1 if how == "sleep" else 60)
    batch = source.open(4, 2, state=False)
    with pytest.raises(kind, match=words):
        play(batch, 7)
    assert not workers_of()


def test_the_timeout_is_for_one_environment_not_for_a_workers_share():
    class Slow(envs.Counting):
        def reset(self, seed=None, options=None):
            time.sleep(0.1)
            return super().reset(seed)

    assert run(Slow, 1, envs=12, workers=1, timeout_seconds=0.8)


def test_workers_leave_signals_to_the_trainer_and_outlive_the_thread_that_started_them():
    source, made = source_of(envs.Counting, workers_allowed=True), []
    thread = threading.Thread(target=lambda: made.append(source.open(1, 1, state=False)))
    thread.start()
    thread.join()
    (worker,) = workers_of()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        worker.send_signal(number)
    assert row(play(made[0], 2)[1][-1].view.groups, "observation") == [2, 2]
    made.clear()  # dropped without close()
    assert not workers_of()


def test_a_factory_from_a_file_reaches_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    file = tmp_path / "json.py"  # a name that `import` would find elsewhere
    file.write_text("from tests.support.small_envs import Counting\nclass Mine(Counting): ...\n")
    assert row(run(f"{file}:Mine", 1, workers=1)[0].outcomes, "reward") == [1, 2]


def test_a_factory_that_cannot_travel_stays_in_the_main_process():
    lock = threading.Lock()
    source = source_of(lambda: lock and envs.Counting(), workers_allowed=True)
    assert source.auto_workers(100_000) == 0
    with pytest.raises(UsageError, match=r"rollout\.workers=0"):
        source.open(2, 2, state=False)


SCRIPT = """
from tests.support.playing import run
from tests.support.small_envs import Breaking

class FromAScript(Breaking): ...

run(lambda: FromAScript("hold the GIL"), 7, workers=1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel to send the signal")
def test_a_hung_worker_dies_with_a_killed_trainer(tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(SCRIPT)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=env) as trainer:
        try:
            assert trainer.stdout.readline() == b"hanging\n"
            (worker,) = workers_of(trainer.pid)
            assert "/dev/shm" not in Path(f"/proc/{worker.pid}/maps").read_text()
        finally:
            trainer.kill()
        reader = threading.Thread(target=trainer.stdout.read, daemon=True)
        reader.start()
        reader.join(10)  # the pipe closes when the worker, its last writer, is gone
        if reader.is_alive():
            worker.kill()
            pytest.fail("the worker outlived its trainer")


@pytest.mark.parametrize(
    ("cpus", "count", "seconds", "expected"),
    [(2, 128, 5e-4, 2), (1, 128, 5e-4, 0), (8, 8, 1e-5, 0), (8, 3, 1e-2, 3), (8, 9, 1e-2, 5)],
)
def test_auto_workers(monkeypatch, cpus, count, seconds, expected):
    monkeypatch.setattr(source_module, "cpu_allowance", lambda: cpus)
    source = source_of(envs.Counting, workers_allowed=True)
    source.step_seconds = seconds
    assert source.auto_workers(count) == expected


@pytest.mark.parametrize(("ranks", "expected"), [("2", 4), ("8", 0), ("16", 0), ("", 8), ("0", 8)])
def test_the_ranks_of_a_machine_share_its_cpus_for_workers(monkeypatch, ranks, expected):
    monkeypatch.setattr(source_module, "cpu_allowance", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    source = source_of(envs.Counting, workers_allowed=True)
    source.step_seconds = 1e-2
    assert source.auto_workers(128) == expected
