"""Running a sweep's jobs as child processes, a few at a time."""

import json
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from time import monotonic, sleep

from mappo.run.printing import discard
from mappo.studies.jobs import Job, Share
from mappo.studies.output import writing_to
from mappo.studies.view import SweepView
from mappo.system import signals
from mappo.system.imports import child_import_path

POLL_SECONDS = 0.2
SAVING_SECONDS = 60.0  # for a child that is told to stop


class Child:
    """A job's process. It saves and stops when its input closes, so also if we are killed."""

    def __init__(self, job: Job, share: Share) -> None:
        self.job = job
        order = {
            "folder": str(job.folder),
            "config": job.config.to_yaml(),
            "keys": share.keys(job),
            "train": job.train,
            "scoring": asdict(job.scoring) if job.scoring else None,
            "scoring_sources": job.needs.scoring_sources,
            "saving_seconds": SAVING_SECONDS,
        }
        with writing_to(job.log):
            job.folder.mkdir(parents=True, exist_ok=True)
            log = job.log.open("ab")
        with log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mappo.cli.sweep_job"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | child_import_path() | share.variables(job),
                start_new_session=True,  # Ctrl-C reaches us alone, so a child is told only once
            )
        assert self.process.stdin
        self._input = self.process.stdin
        with suppress(BrokenPipeError):  # its exit code will tell
            self._input.write(json.dumps(order).encode() + b"\n")
            self._input.flush()

    def ask_to_stop(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()

    def end(self) -> None:
        """Kill it with its workers, unless it has ended."""
        self.ask_to_stop()
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def run_jobs(jobs: Sequence[Job], shares: Sequence[Share], view: SweepView) -> dict[int, int]:
    """The exit code of each job that failed, by its index. No child outlives this call."""
    waiting, failed = deque(enumerate(jobs)), dict[int, int]()
    running: dict[int, tuple[int, Child]] = {}  # by share
    try:
        while waiting or running:
            for place, share in enumerate(shares):
                if waiting and place not in running:
                    index, job = waiting.popleft()
                    with signals.deferred():
                        running[place] = index, Child(job, share)
                    view.started(job)
            sleep(POLL_SECONDS)
            for place, (index, child) in list(running.items()):
                if (code := child.process.poll()) is not None:
                    del running[place]
                    child.end()
                    failed |= {index: code} if code else {}
                    view.ended(child.job, code)
            view.refresh()
    finally:
        with signals.notices_ignored():
            _stop([child for _, child in running.values()], view)
    return failed


def _stop(children: Sequence[Child], view: SweepView) -> None:
    """Let them save. A further Ctrl-C or SIGTERM cuts that short."""
    deadline = monotonic() + SAVING_SECONDS
    try:
        for child in children:
            child.ask_to_stop()
        if children:
            try:
                view.stopping()
            except OSError:  # the reader of a pipe ends with the terminal
                discard(sys.stdout)
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - monotonic()))
    finally:
        with signals.deferred():
            for child in children:
                child.end()
