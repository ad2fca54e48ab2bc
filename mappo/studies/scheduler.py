"""Running a sweep's jobs on this machine, a few at a time."""

import sys
from collections import deque
from collections.abc import Sequence
from time import monotonic, sleep

from mappo.run.printing import discard
from mappo.studies.child import POLL_SECONDS, SAVING_SECONDS, Child
from mappo.studies.jobs import Failure, Job, Share
from mappo.studies.view import SweepView
from mappo.system import signals


def run_jobs(jobs: Sequence[Job], shares: Sequence[Share], view: SweepView) -> list[Failure]:
    """No child outlives this call."""
    waiting, failures = deque(jobs), list[Failure]()
    running: dict[int, tuple[Job, Child]] = {}  # by share
    try:
        while waiting or running:
            for place, share in enumerate(shares):
                if waiting and place not in running:
                    job = waiting.popleft()
                    with signals.deferred():
                        child = Child(job.order(share.keys(job)), share.variables(job))
                        running[place] = job, child
                    view.started(job)
            sleep(POLL_SECONDS)
            for place, (job, child) in list(running.items()):
                if child.process.poll() is not None:
                    del running[place]
                    child.end()
                    if problem := child.problem():
                        failures.append(Failure(job, problem, [job.log]))
                    view.ended(job, failed=bool(problem))
            view.refresh()
    finally:
        with signals.notices_ignored():
            _stop([child for _, child in running.values()], view)
    return failures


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
            child.wait(deadline - monotonic())
    finally:
        with signals.deferred():
            for child in children:
                child.end()
