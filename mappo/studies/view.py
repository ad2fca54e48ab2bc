"""A sweep's progress: bars on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Sequence
from itertools import islice
from math import inf
from pathlib import Path
from time import monotonic

from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from mappo.run.printing import printable, say
from mappo.run.progress import duration, returns_text, terminal
from mappo.studies.jobs import Job
from mappo.studies.runs import last_row
from mappo.studies.scores import read_score

LINE_SECONDS, BAR_SECONDS = 30.0, 0.5
MOST_SHOWN = 32  # running jobs


class SweepView:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self._total, self._ended, self._failed = len(jobs), 0, 0
        self._running: dict[Path, Job] = {}
        self._began = self._shown = monotonic()
        self._tasks: dict[Path, TaskID] = {}
        self._waiting = ""
        self._bars = None
        if console := terminal():
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            self._bars = Progress(
                BarColumn(20), text, console=console, auto_refresh=False, transient=True
            )
            self._overall = self._bars.add_task("starting", total=len(jobs))

    def started(self, job: Job) -> None:
        if job.folder in self._running:
            return
        self._running[job.folder] = job
        if self._bars:
            self._tasks[job.folder] = self._bars.add_task("", total=1, visible=False)
        else:
            verb = "resumed" if last_row(job.folder) else "started"
            say(f"{verb if job.train else 'scoring'}  {job.label}")

    def requeued(self, job: Job) -> None:
        if job.folder in self._running:
            self._remove(job)
            self._print(f"requeued {job.label}")

    def waiting(self, text: str) -> None:
        """A few words on the jobs that do not run yet."""
        self._waiting = text

    def ended(self, job: Job, failed: bool) -> None:
        self._remove(job)
        self._ended, self._failed = self._ended + 1, self._failed + failed
        line = f"FAILED   {job.label}" if failed else f"done     {job.label}: {_result(job)}"
        line += f": see {job.log}" if failed and job.log.exists() else ""
        self._print(f"{line} ({self._ended} of {self._total})")

    def stopping(self) -> None:
        self._print("Stopping, once the runs have saved. Ctrl-C again does not wait.")

    def refresh(self) -> None:
        now = monotonic()
        if now - self._shown < (BAR_SECONDS if self._bars else LINE_SECONDS):
            return
        self._shown = now
        states = {folder: _state(job) for folder, job in self._running.items()}
        done = self._ended + sum(share for share, _ in states.values())
        overall = f"{self._ended} of {self._total} runs ended"
        overall += f", {self._failed} failed" if self._failed else ""
        overall += f", {len(states)} running" if len(states) > MOST_SHOWN else ""
        overall += f", {self._waiting}" if self._waiting else ""
        overall += f", {duration(now - self._began)} so far"
        states = dict(islice(states.items(), MOST_SHOWN))
        if not self._bars:
            say("\n".join([overall, *(f"  {text}" for _, text in states.values())]))
            return
        for folder, (share, text) in states.items():
            text = printable(text, sys.stdout)
            self._bars.update(self._tasks[folder], completed=share, description=text, visible=True)
        self._bars.update(self._overall, completed=done, description=overall, refresh=True)

    def _remove(self, job: Job) -> None:
        if self._running.pop(job.folder, None) and self._bars:
            self._bars.remove_task(self._tasks.pop(job.folder))

    def _print(self, line: str) -> None:
        if self._bars:
            self._bars.console.out(printable(line, sys.stdout), highlight=False)
        else:
            say(line)

    def __enter__(self) -> "SweepView":
        if self._bars:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars:
            self._bars.stop()


def _state(job: Job) -> tuple[float, str]:
    """The share of its steps, or of its time, that a running job has taken, and a line on it."""
    if not (row := last_row(job.folder)):
        return 0.0, f"{job.label}: starting"
    of_time = row["seconds"] / (job.config.max_seconds or inf)
    share = min(1.0, max(row["env_steps"] / job.config.steps, of_time))
    phase = "scoring" if share == 1 and job.scoring else f"{share:.0%}"
    return share, f"{job.label}: {phase}, return {returns_text(row)}"


def _result(job: Job) -> str:
    row = last_row(job.folder)
    text = f"return {returns_text(row)} after {duration(row.get('seconds', 0))}"
    score = read_score(job.folder, int(row.get("env_steps", 0)))
    if job.scoring and score and score.returns:
        returns = {f"return/{group}": x for group, x in score.returns.items()}
        text += f"; {score.mode} {returns_text(returns)}"
        finals = [(name, x) for name, x in score.per_episode.items() if name.startswith("final/")]
        text += "".join(f", {name} {x:.4g}" for name, x in finals[:3])
    return text
