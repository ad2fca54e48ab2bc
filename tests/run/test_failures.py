"""A run that fails says why, and leaves its last whole update behind."""

import gc
from pathlib import Path

import psutil
import pytest

from mappo import Callback, RunError, Trainer
from mappo.adapters.vector import worker
from tests.support.processes import command
from tests.support.runs import (
    ENVS,
    FAULTY,
    assert_same_run,
    equal,
    logged,
    newest,
    resume,
    saved,
    train,
)
from tests.support.trainers import TINY, steps, tiny, trained

BREAKING = (f"env.id={ENVS}:Breaking", "rollout.envs=7", "rollout.length=4")


def leftovers():
    """Workers, and the descriptors of their shared memory."""
    gc.collect()  # the mapping goes with the last tensor that looks at it
    children = [c for c in psutil.Process().children() if worker.__name__ in "".join(c.cmdline())]
    descriptors = [path for path in Path("/proc/self/fd").glob("*") if path.exists()]
    return children, [path for path in descriptors if "memfd:mappo" in str(path.resolve())]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raise", ["run_envs.py", "ValueError: an accident"]),
        ("exit", ["exited with code 3"]),
        ("SIGSEGV", ["killed by SIGSEGV", "run_envs.py"]),
        ("sleep", ["has hung", "env.timeout_seconds"]),
    ],
)
def test_a_broken_worker_ends_the_run_with_a_checkpoint(how, said, capsys):
    patience = f"env.timeout_seconds={2 if how == 'sleep' else 60}"
    before = leftovers()
    assert train(*BREAKING, f"env.kwargs.how={how}", "rollout.workers=1", patience) == 1
    error = capsys.readouterr().err
    assert all(words in error for words in said) and "--resume run" in error
    assert saved() == logged() == [1]
    assert leftovers() == before


@pytest.mark.parametrize("early", [False, True], ids=["at step 7", "in the first reset"])
@pytest.mark.parametrize("how", ["raise", "pipe", "quit"])
def test_an_environments_own_error_is_a_failed_run_with_its_traceback(how, early, capsys):
    kwargs = f"env.kwargs={{how: {how}, early: {early}}}"
    assert train(*BREAKING, kwargs, "rollout.workers=0") == 1
    assert "run_envs.py" in capsys.readouterr().err
    assert not Path("run").exists() if early else saved() == [1]


def test_a_task_that_raises_in_the_probe_is_a_failed_run(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "raise:1")
    assert train(FAULTY) == 1
    assert "ValueError: an accident" in capsys.readouterr().err and not Path("run").exists()


def test_a_nan_reward_is_named_and_the_last_good_checkpoint_stays(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "nan:17")
    assert train(FAULTY) == 1
    assert "'agent_1', step 16 of environment 2: the reward is NaN" in capsys.readouterr().err
    trained(steps(2), "schedule_steps=112", "run_dir=good")
    assert_same_run("run", "good")


@pytest.mark.parametrize(
    "poison", [lambda x: x / 0, lambda x: (x * 0).sqrt()], ids=["loss", "grad"]
)
def test_divergence_reaches_neither_the_weights_nor_a_checkpoint(poison):
    class Poison(Callback):
        calls = 0

        def actor_loss(self, batch):
            self.calls += 1  # the sixth is the third update's second, after one good step
            return poison(batch.log_prob) if self.calls == 6 else None

    trainer = Trainer(tiny(), callbacks=Poison())
    with pytest.raises(RunError, match="actor of group 'agent' became NaN or infinite after 56"):
        trainer.train(progress=False)
    trained(steps(2), "schedule_steps=112", "run_dir=good")
    assert_same_run("run", "good")
    assert equal(trainer.loop.shared_state(), newest("good").shared) and trainer.env_steps == 56


def test_a_wild_learning_rate_fails_with_finite_checkpoints(capsys):
    assert train("ppo.lr=1e30", "checkpoint.every_seconds=0") == 1
    assert "Lower ppo.lr" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in newest().shared.values())


@pytest.mark.parametrize("where", ["log", "checkpoint"])
def test_a_full_disk_is_explained_and_the_run_resumes(where):
    words = (FAULTY, "checkpoint.every_seconds=0", steps(6))
    ending = command(*TINY, *words, FAULT=f"full {where}:31")
    assert ending.code == 1 and "Traceback" not in ending.err
    assert f"error: Cannot write run/{'metrics' if where == 'log' else 'checkpoints'}" in ending.err
    assert "checkpoint at 112 steps" in ending.err
    assert saved()[-1] == 4 and not any(Path("run").rglob("*.partial"))
    assert resume() == train(*words, "run_dir=whole") == 0
    assert_same_run("run", "whole")
