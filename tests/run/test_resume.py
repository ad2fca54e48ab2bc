"""A resumed run is the run that was never stopped."""

import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from torch import nn

from mappo import Config, MappoWarning, Policy, Trainer, UsageError
from mappo.cli import main
from mappo.run.recorder import Recorder
from tests.support.processes import Process, command
from tests.support.runs import (
    FAULTY,
    PYTHON,
    RECURRENT,
    assert_same_run,
    equal,
    events,
    logged,
    newest,
    resume,
    saved,
    train,
)
from tests.support.stored import contents, rows
from tests.support.trainers import TINY, UPDATE, steps, tiny, trained

EVERY_UPDATE = "checkpoint.every_seconds=0"


def assert_unbroken_logs(updates):
    assert logged() == list(range(1, updates + 1))
    board = events()
    tags = {tag for tag in board.Tags()["scalars"] if not tag.startswith("Scores/")}
    assert tags == {name for row in rows() for name in row}
    for name in tags:
        having = [row for row in rows() if name in row]
        assert [event.step for event in board.Scalars(name)] == [r["env_steps"] for r in having]
        assert [e.value for e in board.Scalars(name)] == pytest.approx([r[name] for r in having])
    seconds = [row["seconds"] for row in rows()]
    assert seconds == sorted(set(seconds))


@pytest.mark.parametrize(
    "words",
    [
        RECURRENT,
        ("env.id=mappo/reference", "model.memory=lstm", "critic.actions=true", "env.reward=team"),
        ("env.id=mappo/speaker_listener", "fixed.speaker=random", "model.previous_reward=true"),
    ],
    ids=["gru", "lstm and teams", "a fixed group"],
)
def test_a_run_resumed_mid_episode_in_a_new_process_is_exact(words):
    trained(*words, steps(10), "run_dir=whole")
    with Trainer(tiny(*words, steps(10))) as trainer:
        for _ in range(5):
            trainer.step()
    ending = command("--resume", "run")
    assert (ending.code, ending.err) == (0, "")
    assert_same_run("run", "whole")
    assert_unbroken_logs(10)


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_mid_rollout_saves_the_last_whole_update(name, code):
    ending = command(*TINY, FAULTY, FAULT=f"{name}:17")
    assert ending.code == code and saved() == [2]
    assert "--resume run" in ending.err and "Traceback" not in ending.err
    assert resume() == train(FAULTY, "run_dir=whole") == 0
    assert_same_run("run", "whole")


def signalled_in(function, name):
    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == function:
            signal.raise_signal(getattr(signal, name))

    sys.setprofile(profile)
    return main(["train", *TINY, EVERY_UPDATE])


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_waits_for_a_save(name, code):
    assert Process(signalled_in, "pack", name).wait().code == code
    assert saved() == logged() == [1] and Policy.load("run")


def terminated_in_a_loop_body():
    for _ in Trainer(tiny()):
        signal.raise_signal(signal.SIGTERM)


def test_sigterm_in_the_callers_own_loop_saves_too():
    assert Process(terminated_in_a_loop_body).wait().code == 143
    assert saved() == [1]


PLACES = ("main", "step", "save", "write_atomically")  # each is called within the one before


def killed_in(place, moment, words):
    """Count the calls made within each place, and `kill -9` at the given one."""
    counts, frames = Counter(), {}

    def profile(frame, event, _):
        name = frame.f_code.co_name
        if event == "call" and name in PLACES:
            frames.setdefault(name, frame)
        elif event == "return" and frames.get(name) is frame:
            del frames[name]
        for name in frames:
            counts[name] += 1
        if counts[place] == moment:
            while frame and frame.f_code is not Recorder.save.__code__:
                frame = frame.f_back
            print("in a save" if frame else "elsewhere", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(profile)
    main(["train", *words])
    sys.setprofile(None)
    print(*(counts[name] for name in PLACES), file=sys.stderr)


def test_a_run_killed_at_twenty_random_moments_ends_as_if_it_never_was():
    method = "callbacks.bonus.id=tests.support.methods:Bonus"  # with a network and a random stream
    untaped = "cpu_tapes=false"  # or most moments would fall into the recording of tapes
    words, rng = (*TINY, *RECURRENT, EVERY_UPDATE, untaped, method, steps(30)), random.Random(0)
    sample = Process(killed_in, "main", -1, (*words, steps(2), "run_dir=sample")).wait()
    calls = dict(zip(PLACES, map(int, sample.err.split()), strict=True))
    in_saves = torn = 0
    for place in PLACES * 5:
        again = ("--resume", "run") if Path("run/config.yaml").exists() else words
        ending = Process(killed_in, place, 1 + int(rng.random() * calls[place]), again).wait()
        assert ending.code == -signal.SIGKILL and "warning" not in ending.err
        in_saves += "in a save" in ending.err
        torn += any(Path("run").rglob("*.partial"))
    print(f"{in_saves} kills in a save, {torn} with a half-written file, reached {saved()}")
    assert in_saves >= 3 and saved()[-1] >= 5
    assert resume() == main(["train", *words, "run_dir=whole"]) == 0
    assert_same_run("run", "whole")
    assert_unbroken_logs(30)
    assert not any(Path("run").rglob("*.partial"))


def test_a_run_killed_before_its_first_checkpoint_starts_over():
    assert command(*TINY, FAULTY, FAULT="SIGKILL:17").code == -signal.SIGKILL
    assert (saved(), logged()) == ([], [1, 2])
    assert resume() == train(FAULTY, "run_dir=whole") == 0
    assert_same_run("run", "whole")
    assert_unbroken_logs(4)


def test_steps_extends_a_finished_run_and_keeps_a_schedule_that_was_given(capsys):
    assert train(f"schedule_steps={4 * UPDATE}") == resume() == 0
    assert "already has its 112 steps" in capsys.readouterr().out and logged() == [1, 2, 3, 4]
    assert resume(steps(7)) == train(steps(7), f"schedule_steps={4 * UPDATE}", "run_dir=whole") == 0
    assert_same_run("run", "whole")
    assert_unbroken_logs(7)
    assert rows()[-1]["lr"] == rows()[-2]["lr"] > 0
    assert Config.load("run/config.yaml").steps == 7 * UPDATE


def test_resuming_a_finished_run_writes_the_policy_that_a_kill_prevented():
    trained()
    whole = Path("run/policy.safetensors").stat().st_size
    Path("run/policy.safetensors").unlink()
    Trainer.resume("run").train()
    assert Path("run/policy.safetensors").stat().st_size == whole and Policy.load("run")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(damage, capsys):
    trained(EVERY_UPDATE, "run_dir=whole")
    trained(EVERY_UPDATE)
    last = max(Path("run/checkpoints").glob("step-*"))
    last.write_bytes(damage(last.read_bytes()))
    assert resume() == 0
    output = capsys.readouterr()
    assert f"warning: {last} is damaged" in output.err and "84 steps" in output.out
    assert last.with_suffix(".damaged").exists()
    assert_same_run("run", "whole")
    assert_unbroken_logs(4)


def test_with_no_whole_checkpoint_nothing_is_touched(capsys):
    trained()
    for file in Path("run/checkpoints").iterdir():
        file.write_bytes(b"?")
    before = contents("run")
    assert resume() == 2 and "init_from=" in capsys.readouterr().err
    assert contents("run") == before


def test_a_log_that_was_edited_or_torn_gains_no_repeated_step():
    trained(EVERY_UPDATE)
    max(Path("run/checkpoints").glob("step-*")).unlink()
    log = Path("run/metrics.jsonl")
    log.write_bytes(log.read_bytes().partition(b"\n")[2] + b'{"env_steps": 1')
    assert resume(steps(5)) == 0 and logged() == [2, 3, 4, 5]
    log.write_bytes(b"\0\xff\n[]\n" + log.read_bytes())
    assert resume(steps(6)) == 0
    assert [event.step // UPDATE for event in events().Scalars("lr")] == [1, 2, 3, 4, 5, 6]


def test_python_environments_restart_their_episodes_and_say_so():
    trained(*PYTHON)
    with pytest.warns(MappoWarning, match="cannot be saved, so episodes restart"):
        trainer = Trainer.resume("run", steps(6))
    assert equal(trainer.loop.shared_state(), newest().shared)
    trainer.train(progress=False)
    assert_unbroken_logs(6)


class Encoder(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 5)


def test_a_model_given_in_code_must_be_given_again():
    trained(encoder=Encoder)
    with pytest.raises(UsageError, match="needs it again") as refusal:
        Trainer.resume("run")
    Trainer.resume("run", steps(5), encoder=Encoder).train(progress=False)
    assert refusal and logged()[-1] == 5  # the lock was freed although the error is still held


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "ppo.lr=0.5"], "cannot change ppo.lr"),
        (["run", "stepz=9"], "Did you mean steps"),
        (["run", "env.id=mappo/reference"], "does not fit this run"),
        (["run/checkpoints/best.safetensors"], "init_from=run/checkpoints/best"),
        (["rum"], "Runs beside it: run"),
        (["."], "but no run"),
    ],
)
def test_a_refused_resume_changes_nothing(words, said, capsys):
    trained()
    Path("config.yaml").write_text("steps: 5  # the user's own\n")
    before = contents(".")
    assert main(["train", "--resume", *words]) == 2
    assert said in capsys.readouterr().err and contents(".") == before


def test_two_trainers_cannot_write_one_folder():
    with Trainer(tiny()) as first, Trainer(tiny()) as second:  # both were built while it was free
        first.step()
        ending = command("--resume", "run")
        assert ending.code == 2 and "Another trainer is writing" in ending.err
        with pytest.raises(UsageError, match="Another trainer is writing"):
            second.step()
        first.step()
    assert resume() == 0
    assert_unbroken_logs(4)
