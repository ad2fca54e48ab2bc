"""Resuming your own run just works, and a stranger's imports nothing unless you say so."""

from pathlib import Path

import pytest

from mappo import Config, Trainer, UsageError
from tests.run.small_runs import FAULTY, resume, steps, trained
from tests.run.test_resume import Encoder

MARKING = "from pathlib import Path\nPath('imported').touch()\n"


def edit_config(*words):
    path = Path("run/config.yaml")
    path.write_text(Config.load(path).replace(*words).to_yaml())


def test_a_run_that_names_code_resumes_for_its_author_only(monkeypatch, capsys):
    trained(FAULTY)
    assert resume(steps(5)) == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    assert resume(steps(6)) == 2 and "--trust" in capsys.readouterr().err
    assert resume(steps(6), "--trust") == 0
    assert resume(steps(7)) == 0  # it is now theirs
    assert Path("someone else/mappo/key").stat().st_mode & 0o077 == 0


def test_naming_the_code_again_vouches_for_it():
    trained(FAULTY)
    Path("run/run.json").unlink()
    assert resume() == 2 and resume(FAULTY) == 0


def test_a_run_that_names_no_code_needs_no_trust():
    trained()
    Path("run/run.json").write_text("[]")
    assert resume() == 0


@pytest.mark.parametrize("key", ["env.id", "model.encoder", "model.critic", "fixed.agent_0"])
def test_code_added_to_a_signed_run_is_not_imported(key):
    trained(FAULTY)
    Path("marking.py").write_text(MARKING)
    edit_config(f"{key}=marking.py:anything")
    with pytest.raises(UsageError, match="names code to import"):
        Trainer.resume("run")
    assert not Path("imported").exists()


def test_passing_a_class_does_not_vouch_for_the_name_that_it_replaces():
    trained(encoder=Encoder)
    Path("marking.py").write_text(MARKING)
    edit_config("model.encoder=marking.py:anything")
    Trainer.resume("run", encoder=Encoder).train()
    assert resume() == 2 and not Path("imported").exists()


def test_without_a_home_for_the_key_runs_train_but_are_not_signed(monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", "a file")
    trained(FAULTY)
    assert resume() == 2 and resume("--trust") == 0
