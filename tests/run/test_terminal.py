"""Signals, closed terminals and debuggers, with real processes on real pseudo-terminals."""

import faulthandler
import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from mappo import Trainer
from mappo.cli import main
from mappo.run import checkpoints
from mappo.system import signals
from tests.studies.test_sweep import SWEEP, TASK, until
from tests.support.processes import PATIENCE, Process
from tests.support.runs import FAULTY, PYTHON, saved
from tests.support.trainers import TINY, tiny, trained

NOTICES = [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
COLUMNS = 120


def attached(name, function, arguments):
    """Make the terminal this process's own, so that closing it sends SIGHUP."""
    os.setsid()
    terminal = os.open(name, os.O_RDWR)
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for descriptor in (0, 1, 2):
        os.dup2(terminal, descriptor)
    sys.stdin, sys.stdout = os.fdopen(0), os.fdopen(1, "w")
    try:
        return function(*arguments)
    finally:
        sys.stdout.flush()  # as Python does at exit, where a failure changes the code
        sys.stderr.flush()


class Terminal:
    def __init__(self, function, *arguments):
        self._ours, theirs = self._open = list(pty.openpty())
        variables = {"TERM": "xterm", "COLUMNS": str(COLUMNS), "PYTHONBREAKPOINT": ""}
        self.process = Process(attached, os.ttyname(theirs), function, arguments, **variables)
        self._shown = b""

    def read_until(self, text):
        while text.encode() not in self._shown:
            assert select.select([self._ours], [], [], PATIENCE)[0], self._shown
            self._shown += os.read(self._ours, 4096)
        shown, _, self._shown = self._shown.partition(text.encode())
        return shown.decode()

    def type(self, line):
        os.write(self._ours, line.encode() + b"\n")

    def close(self):
        while self._open:
            os.close(self._open.pop())


@pytest.fixture
def on_terminal():
    """A process that waits at a prompt ends only with its terminal."""
    with ExitStack() as stack:
        yield lambda *call: stack.enter_context(closing(Terminal(*call)))


def signalled_with_workers(number):
    def scheduler(trainer, _):
        if trainer.counters.updates == 3:
            (worker,) = psutil.Process().children()
            worker.send_signal(number)
        if trainer.counters.updates == 4:  # for which the worker was still there
            signal.raise_signal(number)

    trained(*PYTHON, "rollout.workers=1", callbacks=[scheduler])


@pytest.mark.parametrize("number", NOTICES)
def test_a_signal_to_every_process_saves(number):
    assert Process(signalled_with_workers, number).wait().code == 128 + number
    assert saved() == [3]


def test_closing_the_terminal_saves(on_terminal):
    terminal = on_terminal(main, ["train", *TINY, "steps=1e9"])
    terminal.read_until("left")
    terminal.close()
    assert terminal.process.wait().code == 129 and saved()[-1] >= 1


def under_nohup():
    def wait_for_the_hangup(*_):
        until(lambda: not os.isatty(1))

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    trainer = Trainer(tiny(), callbacks=[wait_for_the_hangup])
    trainer.train()
    with signals.deferred():  # in which a sweep starts its runs
        return subprocess.run(["sh", "-c", "kill -HUP $$"], check=False).returncode


def test_a_run_that_ignores_sighup_outlives_its_terminal(on_terminal):
    terminal = on_terminal(under_nohup)
    terminal.read_until("starting")
    terminal.close()
    assert terminal.process.wait().code == 0 and saved() == [4]


def with_no_reader_of_errors():
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    os.close(reading)
    return main(["train", *TINY, FAULTY])


def test_a_pipe_that_ended_with_the_terminal_does_not_change_the_code():
    assert Process(with_no_reader_of_errors, FAULT="SIGHUP:17").wait().code == 129
    assert saved() == [2]


def with_own_handlers():
    calls = []

    def send(trainer, _):
        if trainer.counters.updates == 1:
            signal.signal(signal.SIGTERM, lambda number, _: calls.append(number))
        with signals.deferred():
            for number in (*NOTICES, signal.SIGTERM):
                signal.raise_signal(number)

    signal.signal(signal.SIGHUP, lambda number, _: calls.append(number))
    faulthandler.register(signal.SIGUSR1, 2)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    trained(callbacks=[send])
    for number in (*NOTICES, signal.SIGTERM):
        signal.raise_signal(number)
    assert calls == [signal.SIGHUP, signal.SIGTERM] * 5


def test_a_programs_own_handlers_stay():
    ending = Process(with_own_handlers).wait()
    assert ending.code == 0, ending.err
    assert saved() == [4] and ending.err.count("in with_own_handlers") == 5


def hung_up_twice():
    with signals.sigterm_raises():
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)
            Path("saved").touch()


def test_a_second_sighup_does_not_cut_the_way_out_short():
    assert Process(hung_up_twice).wait().code == 129 and Path("saved").exists()


def test_a_sweep_saves_when_its_terminal_closes_however_often_it_is_told(on_terminal):
    Path("task.py").write_text(TASK)
    Path("wait").touch()
    terminal = on_terminal(main, SWEEP)
    while not Path("pids").exists():
        terminal.read_until("so far")
    sweep, run = (psutil.Process(int(pid)) for pid in Path("pids").read_text().split())
    run.suspend()  # as if its save took long
    terminal.close()
    with suppress(psutil.NoSuchProcess):
        for number in NOTICES * 5:
            time.sleep(0.02)
            sweep.send_signal(number)
        run.resume()
    assert terminal.process.wait().code in (129, 138)
    assert checkpoints.saved_steps(Path("out/seed-0")) == 50


def debugged():
    def callback(trainer, metrics):
        metrics["final/won"] = 0.75
        if trainer.counters.updates == 2:
            breakpoint()

    Trainer(tiny(), callbacks=[callback]).train()


def test_a_breakpoint_has_the_terminal_to_itself(on_terminal):
    terminal = on_terminal(debugged)
    before = terminal.read_until("(Pdb) ")
    assert "\x1b[?25l" not in before  # which hides the cursor
    bar = re.sub(r"\x1b\[[\d;]*m", "", before.partition("\r\n")[0].rpartition("\r")[2])
    assert bar[:COLUMNS].endswith("  final/won 0.75")
    assert bar[COLUMNS:].startswith(("--Return--", "> "))  # which so wraps onto a row of its own
    terminal.type("p type(__import__('sys').stdout).__name__, 6 * 7")
    answer = terminal.read_until("(Pdb) ")
    assert "('TextIOWrapper', 42)" in answer and "steps" not in answer
    terminal.type("continue")
    terminal.read_until("112/112 steps")
    assert terminal.process.wait().code == 0
