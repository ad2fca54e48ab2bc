"""The SLURM job that this process is part of."""

import os
import re
import signal
import subprocess
from contextlib import suppress

ANSWER_SECONDS = 10


def number() -> str | None:
    """As `scontrol` takes it."""
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{task}"
    return os.environ.get("SLURM_JOB_ID") or None


def requeues() -> int:
    """The variable alone would not do, since `sbatch` passes it on to the jobs of a job."""
    told = os.environ.get("SLURM_RESTART_COUNT", "")
    if not told.isdecimal():
        return 0
    # SLURM's own count is one ahead while it ends an attempt.
    return min(int(told), int(_status().get("Restarts", told)))


def is_interrupted() -> bool:
    """Whether SLURM is known to be taking the allocation away before its time limit."""
    status = _status()
    return _is_in_grace_time(status) or status.get("JobState", "RUNNING") != "RUNNING"


def requeue_if_preempted() -> None:
    """For a process that is about to exit.

    With a `GraceTime`, SLURM first sends SIGTERM, and requeues only the jobs that outlast that
    time. One that saves and exits would count as failed.
    """
    status = _status()
    if _is_in_grace_time(status) and status.get("Requeue") == "1":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # another follows, and must not cut the exit
        _scontrol("requeue")


def _is_in_grace_time(status: dict[str, str]) -> bool:
    return status.get("JobState") == "RUNNING" and status.get("PreemptTime", "None") != "None"


def _status() -> dict[str, str]:
    said = _scontrol("show", "job")
    return dict(re.findall(r"\s(JobState|PreemptTime|Requeue|Restarts(?==\d+\s))=(\S+)", said))


def _scontrol(*words: str) -> str:
    """Empty outside a job, and where SLURM cannot be asked, as in many containers."""
    if job := number():
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                ["scontrol", *words, job],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=ANSWER_SECONDS,
            ).stdout
    return ""
