"""Following a sweep's jobs on SLURM. They do not depend on it, so it may be stopped at any time."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep

from mappo.errors import RunError
from mappo.studies.child import last_words
from mappo.studies.jobs import Failure, Job
from mappo.studies.slurm.arrays import ENDED, SlurmJob, listed, queued, refuse_strays, submit
from mappo.studies.slurm.settings import Settings
from mappo.studies.view import SweepView
from mappo.system import signals

SHORTEST_PAUSE, LONGEST_PAUSE = 2.0, 30.0  # seconds; a cluster's controller serves everyone
GONE = "GONE"  # SLURM forgets a job some minutes after its end
CACHE_SECONDS = 65.0  # NFS may hide for a minute what another machine has written


class Watch:
    def __init__(self, folder: Path, jobs: Sequence[Job], settings: Settings) -> None:
        refuse_strays(folder)
        self._folder, self._settings = folder, settings
        self._jobs = {job.folder: job for job in jobs}
        self._open = {x.run: x for x in queued(folder) if x.run in self._jobs}
        self.picked_up = set(self._open)
        self._missed_at: dict[str, float] = {}  # by job, when its results were first looked for

    def submit_missing(self) -> None:
        self._submit([job for run, job in self._jobs.items() if run not in self._open])

    @property
    def open(self) -> list[SlurmJob]:
        """The jobs that have not been seen to end."""
        return list(self._open.values())

    def until_ended(self, view: SweepView) -> list[Failure]:
        began, failures = monotonic(), list[Failure]()
        while self._open:
            asked = monotonic()
            try:
                now = {x.id: x for x in listed(self._folder)}
            except RunError:
                view.waiting("SLURM does not answer")
            else:
                self._open = {
                    run: now.get(x.id, replace(x, state=GONE)) for run, x in self._open.items()
                }
                failures += self._collect_ended(view)
                self._show(view)
            pause = min(LONGEST_PAUSE, max(SHORTEST_PAUSE, (asked - began) / 50))
            while self._open and monotonic() < asked + pause:
                sleep(SHORTEST_PAUSE)
                view.refresh()
        return failures

    def _submit(self, jobs: Sequence[Job]) -> None:
        with signals.deferred():  # a job that has started waits for what submitit writes next
            self._open |= {x.run: x for x in submit(self._folder, jobs, self._settings)}

    def _collect_ended(self, view: SweepView) -> list[Failure]:
        """The run's folder says whether a job did its work. SLURM only says why not."""
        failures, again = [], []
        for ended in [x for x in self.open if x.state in (*ENDED, GONE)]:
            job = self._jobs[ended.run]
            if (left := job.left()) is None:
                view.ended(job, failed=False)
            elif ended.state == "COMPLETED" and job.folder in self.picked_up:
                self.picked_up.remove(job.folder)  # an earlier command asked for another scoring
                again.append(left)
            elif self._may_still_show(ended):
                continue
            else:
                logs = [log for log in (job.log, ended.log) if log.exists()]
                failures.append(Failure(job, _problem(ended), logs))
                view.ended(job, failed=True)
            del self._open[ended.run]
        self._submit(again)
        return failures

    def _may_still_show(self, ended: SlurmJob) -> bool:
        """Whether the job may have done its work, which this machine does not see yet."""
        if ended.state not in ("COMPLETED", GONE):
            return False
        return monotonic() < self._missed_at.setdefault(ended.id, monotonic()) + CACHE_SECONDS

    def _show(self, view: SweepView) -> None:
        for x in self.open:
            if x.state == "RUNNING":
                view.started(self._jobs[x.run])
            elif x.state == "PENDING":
                view.requeued(self._jobs[x.run])
        reasons = [x.reason for x in self.open if x.state == "PENDING"]
        why = ", ".join(sorted(set(reasons) - {"", "None"}))
        view.waiting(f"{len(reasons)} queued" + (f" ({why})" if why else "") if reasons else "")


def _problem(ended: SlurmJob) -> str:
    if ended.state == "FAILED" and ended.log.exists():
        return last_words(ended.log) or f"job {ended.id} failed"
    if ended.state == "FAILED":
        return f"job {ended.id} wrote no log. Choose an --out that the nodes can write to"
    if ended.state in ("COMPLETED", GONE):
        return f"job {ended.id} left the queue before the run was finished"
    return f"SLURM ended job {ended.id} as {ended.state}"
