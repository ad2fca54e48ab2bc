"""A trainer writes to its own folder, wherever that goes, and to no other."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from mappo import Config, Policy, RunError, Trainer
from tests.support.runs import logged, resume, saved
from tests.support.stored import contents
from tests.support.trainers import steps, tiny, trained


def test_a_renamed_run_goes_on_in_its_folder_and_leaves_the_next_of_that_name_alone():
    first = Trainer(tiny())
    first.step()
    Path("run").rename("kept")
    trained(steps(1), "seed=9")
    second = contents("run")
    first.train(progress=False)
    assert contents("run") == second and first.run_dir == Path("kept").absolute()
    assert saved("kept") == [4] and logged("kept") == [1, 2, 3, 4]


def test_another_working_folder_changes_nothing(monkeypatch):
    home = Path.cwd()
    trained(steps(1), "seed=9", "run_dir=other/run")
    other, trainer = contents(home / "other"), Trainer(tiny())
    trainer.step()
    monkeypatch.chdir("other")
    trainer.train(progress=False)
    assert contents(home / "other") == other and saved(home / "run") == [4]
    assert trainer.run_dir == home / "run"


def test_a_deleted_run_does_not_write_into_the_next_of_that_name():
    first = Trainer(tiny())
    first.step()
    shutil.rmtree("run")
    trained(steps(1), "seed=9")
    second = contents("run")
    with pytest.warns(match="is gone"), pytest.raises(RunError, match="is gone"):
        first.train(progress=False)
    assert contents("run") == second and first.policy.save("rescued").exists()


def test_a_file_system_without_locks_takes_a_run_and_its_resume():
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))):
        trained(steps(1))
        assert resume(steps(2)) == 0 and saved() == [1, 2]


def test_a_name_is_kept_as_it_was_typed():
    trainer = trained(steps(1), "name=ours/v2", "run_dir=null")
    assert Config.load(trainer.run_dir).name == "ours/v2"
    assert trainer.run_dir == Path("runs/ours_v2-1")


def falling(trainer, metrics):
    metrics["score"] = -trainer.env_steps


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 999)])
def test_a_resume_finds_a_new_best_if_the_old_one_is_lost(damage):
    trained(steps(2), "checkpoint.best=score", callbacks=[falling])
    damage(best := Path("run/checkpoints/best.safetensors"))
    Trainer.resume("run", steps(3), callbacks=[falling]).train(progress=False)
    assert Policy.load(best).groups
