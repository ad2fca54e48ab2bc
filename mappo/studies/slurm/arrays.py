"""Submitting runs as a job array, and finding them in SLURM's queue again.

Each array has a folder under `SWEEP/slurm/`, with submitit's files and the list of its runs. SLURM
knows the path of the array's script, so no job id is stored, and none can be stale. submitit's own
account of a job is not used: it needs SLURM's database, and would unpickle what the folder holds.
"""

import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from io import StringIO
from pathlib import Path

from mappo.errors import RunError, UsageError
from mappo.studies.jobs import Job
from mappo.studies.manifest import ARRAYS
from mappo.studies.output import write_output, writing_to
from mappo.studies.slurm.settings import Settings, executor
from mappo.studies.slurm.task import Task

RUNS = "runs.json"  # the folder of each of an array's runs, by its index
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT"),
}


@dataclass(frozen=True)
class SlurmJob:
    id: str  # as `scancel` takes it
    run: Path
    log: Path
    state: str = "PENDING"
    reason: str = ""  # why it waits


def submit(folder: Path, jobs: Sequence[Job], settings: Settings) -> list[SlurmJob]:
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    if not jobs:
        return []
    array = folder / ARRAYS / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
    runs = [str(job.folder.relative_to(folder)) for job in jobs]
    write_output(array / RUNS, json.dumps(runs, indent=2).encode() + b"\n")
    tasks = [Task(job.order({}), job.config.device) for job in jobs]
    try:
        with writing_to(array), redirect_stderr(StringIO()), _outside_any_job():
            submitted = executor(array.resolve(), settings).submit_array(tasks)
    except (FailedJobError, FailedSubmissionError) as error:  # it holds what sbatch printed
        shutil.rmtree(array, ignore_errors=True)
        raise UsageError(f"SLURM refused the jobs. Check the keys of --slurm.\n{error}") from None
    return [
        SlurmJob(x.job_id, job.folder, _log(array, x.job_id))
        for job, x in zip(jobs, submitted, strict=True)
    ]


def listed(folder: Path) -> list[SlurmJob]:
    """This user's jobs of this sweep, with those that have just ended."""
    if not ((folder / ARRAYS).is_dir() and shutil.which("squeue")):
        return []
    runs_of, found = cache(_runs), []
    for name, state, reason, array in _rows(folder):
        with suppress(ValueError, IndexError):  # a stray
            run = runs_of(array)[int(name.partition("_")[2] or 0)]
            found.append(SlurmJob(name, folder / run, _log(array, name), state, reason))
    return found


def refuse_strays(folder: Path) -> None:
    """The jobs of a sweep whose folder was deleted would write their runs into a new one there."""
    strays = [
        SlurmJob(name, folder, _log(array, name))
        for name, state, _, array in _rows(folder)
        if state not in ENDED and not (array / RUNS).exists()
    ]
    if strays:
        raise UsageError(
            f"SLURM still has jobs of a deleted sweep in {folder}, which may write there. Choose "
            f"another --out, or end them and then delete the folder again: {cancel_command(strays)}"
        )


def queued(folder: Path) -> list[SlurmJob]:
    """The jobs of this sweep that wait or run."""
    return [x for x in listed(folder) if x.state not in ENDED]


def cancel_command(jobs: Sequence[SlurmJob]) -> str:
    return " ".join(["scancel", *dict.fromkeys(x.id.partition("_")[0] for x in jobs)])


def _rows(folder: Path) -> Iterator[tuple[str, str, str, Path]]:
    """The id, state, reason and array of each job whose script is in this sweep's folder."""
    arrays = (folder / ARRAYS).resolve()
    for line in _squeue().splitlines():
        with suppress(ValueError):  # another program's job may have any command
            name, state, reason, script = line.split("|", 3)
            if Path(script).parent.parent == arrays:
                yield name, state, reason, folder / ARRAYS / Path(script).parent.name


def _squeue() -> str:
    command = ["squeue", "--me", "--all", "--array", "--states=all", "--noheader"]
    # With these, users filter and format their own `squeue`.
    variables = {k: x for k, x in os.environ.items() if not k.startswith("SQUEUE_")}
    asked = subprocess.run(
        [*command, "--format=%i|%T|%r|%o"],
        capture_output=True,
        errors="surrogateescape",
        env=variables,
    )
    if asked.returncode:
        raise RunError(
            f"SLURM does not say which jobs of this sweep it has ({asked.stderr.strip()}). Run the "
            "same command again once `squeue` works."
        )
    return asked.stdout


def _log(array: Path, job_id: str) -> Path:
    return array / f"{job_id}_0_log.out"  # as submitit names it


def _runs(array: Path) -> list[str]:
    try:
        return [str(run) for run in json.loads((array / RUNS).read_bytes())]
    except (OSError, TypeError, ValueError):  # the folder was deleted
        return []


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """If the sweep itself is a job, its runs must not inherit that job's resources."""
    from submitit.helpers import clean_env

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    settings = {k: x for k, x in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
    with clean_env():
        os.environ.update(settings)
        yield
