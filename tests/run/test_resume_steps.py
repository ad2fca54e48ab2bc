"""On resume, `steps` is the run's total."""

from pathlib import Path

import pytest

from mappo import Config, Trainer, UsageError


def test_fewer_steps_than_were_done_do_not_end_the_run(tmp_path: Path) -> None:
    small = ("rollout.envs=2", "rollout.length=5", "ppo.epochs=1", "threads=1", "device=cpu")
    run = tmp_path / "run"
    with Trainer(Config.load("spread", *small, "steps=1000", f"run_dir={run}")) as trainer:
        trainer.step()
    with pytest.raises(UsageError, match="give steps=14"):
        Trainer.resume(run, "steps=4")
    assert Config.load(run).steps == 1000

    Trainer.resume(run, "steps=15").train(progress=False)  # ends at 20, with a whole update
    with Trainer.resume(run, "steps=15") as trainer:  # the same command again is no mistake
        assert trainer.finished
