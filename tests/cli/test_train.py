"""`mappo train`: exit codes, folders, and what it prints."""

import io
import os
import pty
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from mappo import Config, Policy
from mappo.cli import main
from mappo.config.section import keys_of
from tests.support.processes import Process
from tests.support.runs import PYTHON, events, logged, resume, train
from tests.support.stored import contents, rows
from tests.support.trainers import TINY, steps

SCRIPT = Path(__file__).parents[2] / "scripts/train.py"
ODD_NAMES = (
    *PYTHON,
    r'env.kwargs.agents=["[bold]é[/red]", "\e]0;title\a\e[2J"]',
    "groups=separate",
    "fixed={'[bold]é[/red]': random}",
)


def test_help_lists_every_key_and_imports_no_torch():
    words = [sys.executable, "-X", "importtime", SCRIPT, "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert not [key for key in keys_of(Config) if key not in result.stdout]
    assert "mappo.config" in result.stderr and not re.search(r"\| +torch$", result.stderr, re.M)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("ppo.lrr=1", "Did you mean ppo.lr"),
        ("ppo.gamma=2", "ppo.gamma must be"),
        ("env.id=mappo/spred", "spread"),
        ("env.kwargs.M=2", "no such setting"),
        ("model.encoder=absent.py:Encoder", "no file"),
        ("fixed.nobody=random", "names no group"),
        ("device=cuda:99", "CUDA devices"),
        ("rollout.envs=1e12", "Lower rollout.envs"),
        ("init_from=nowhere", "There is no nowhere"),
        ("init_from=file", "not a mappo file"),
        ("run_dir=file/run", "Cannot create the run folder"),
        ("run_dir=" + "x" * 300, "Cannot create the run folder"),
        ("--resume", "expected one argument"),
    ],
    ids=lambda text: text[:25],
)
def test_bad_input_exits_with_2_and_leaves_no_folder(word, said, capsys):
    Path("file").write_text("text")
    assert train(word) == 2
    output = capsys.readouterr()
    assert said in output.err and "Traceback" not in output.err and not output.out
    assert os.listdir() == ["file"]


def test_an_unknown_command_names_the_nearest(capsys):
    assert main(["trian"]) == 2 and "Did you mean train?" in capsys.readouterr().err


def test_a_run_is_never_overwritten(capsys):
    assert train() == 0
    before = contents("run")
    assert train("seed=1") == 2 and "--resume" in capsys.readouterr().err
    assert contents("run") == before


def test_folders_are_numbered_and_a_name_cannot_leave_them():
    for name in ("null", "null", "../../up"):
        assert train("run_dir=null", f"name={name}", "steps=1") == 0
    assert sorted(os.listdir("runs")) == ["spread-1", "spread-2", "up-1"]


def test_a_new_run_leaves_the_saves_of_runs_below_it_alone():
    theirs = Path("run/inner/checkpoints/best.safetensors.partial")
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    assert train("steps=1") == 0 and theirs.exists()


def test_the_printed_commands_work_for_a_path_with_spaces_and_accents(capsys):
    run = "mes essais/l'été [1]"
    assert train(f"run_dir={run}") == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if "--resume" in line)
    words = shlex.split(line, comments=True)
    assert main(words[words.index("train") :]) == 0
    assert logged(run)[-1] == 8 and Policy.load(run) and len(events(run).Scalars("lr")) == 8


def test_piped_progress_is_plain_lines(capsys):
    assert train() == 0
    output = capsys.readouterr()
    score = re.escape(f"{rows()[-1]['return/agent']:.4g}")
    assert re.search(
        rf"^112/112 steps  [\d,]+/s  0:00 left  return agent {score}$", output.out, re.M
    )
    assert "28/112 steps" in output.out and "Saved in run" in output.out
    assert not re.search("[\x1b\r]", output.out) and not output.err


def on_terminal(name, words):
    os.dup2(os.open(name, os.O_WRONLY), 1)
    return main(["train", *TINY, *words])


def read_to_end(descriptor):
    shown = b""
    with suppress(OSError), open(descriptor, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    return shown.decode()


def test_a_terminal_gets_a_bar_and_names_stay_text():
    ours, theirs = pty.openpty()
    variables = {"TERM": "xterm", "COLUMNS": "120"}
    process = Process(on_terminal, os.ttyname(theirs), ODD_NAMES, **variables)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read_to_end, ours)
        with open(theirs):
            assert process.wait().code == 0
    text = reading.result()
    assert "━" in text and "112/112 steps" in text and "\x1b[?25l" not in text  # hides a cursor
    assert re.search(r"left  return [^\n]*\[bold\]é\[/red\]", text)
    assert "\x1b]0;" not in text and "\x1b[2J" not in text


@pytest.mark.parametrize("fixed", [r'"\e]0;title\a\e[2J"', "'[bold]é[/red]'"])
def test_odd_names_stay_text_in_an_ascii_pipe(fixed, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", pipe)
    assert train(*ODD_NAMES, f"fixed={{{fixed}: random}}") == resume(steps(5)) == 0
    text = pipe.buffer.getvalue().decode()
    assert r"[bold]\xe9[/red]" in text and r"\x1b[2J" in text and not re.search("[\x1b\a]", text)


def with_no_reader():
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    os.close(reading)
    return main(["train", *TINY])


def test_a_closed_pipe_ends_the_run_quietly_and_it_can_resume():
    ending = Process(with_no_reader).wait()
    assert (ending.code, ending.err) == (1, "")
    assert resume() == 0 and logged() == [1, 2, 3, 4]


def test_the_progress_and_the_closing_line_show_final_metrics(capsys):
    assert train("env.id=mappo/recall", "env.metrics=[success]") == 0
    final = f"final/success {rows()[-1]['final/success']:.4g}"
    output = capsys.readouterr().out
    assert re.search(rf"^112/112 steps .* return .*  {final}$", output, re.M)
    assert re.search(rf"^Trained .* {final}\.$", output, re.M)
