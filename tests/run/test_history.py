"""What a run keeps of its past."""

import json
from pathlib import Path

import pytest

from mappo import Config, Trainer
from mappo.run import record
from mappo.run.checkpoints import Checkpoint


def test_of_equal_scores_the_newest_is_the_best(tmp_path: Path) -> None:
    def draw(trainer: Trainer, metrics: dict[str, float]) -> None:
        metrics["wins"] = 0.0

    small = ("rollout.envs=2", "rollout.length=5", "ppo.epochs=1", "threads=1", "device=cpu")
    keys = ("steps=30", "checkpoint.every_seconds=1e-9", f"run_dir={tmp_path / 'run'}")
    config = Config.load("spread", *small, *keys, "checkpoint.best=wins")
    Trainer(config, callbacks=[draw]).train(progress=False)
    assert Checkpoint.read(tmp_path / "run/checkpoints/best.safetensors").counters.env_steps == 30


def test_a_resume_keeps_the_versions_that_the_run_began_on(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for commit in "aabcc":
        monkeypatch.setattr(record, "_git_commit", lambda _, commit=commit: commit)
        record.write(tmp_path, {})
    written = json.loads((tmp_path / "run.json").read_text())
    assert [each["git"] for each in (*written["earlier"], written)] == ["a", "b", "c"]
