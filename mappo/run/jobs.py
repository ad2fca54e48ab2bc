"""How a command whose job is started again finds the run that it began.

Under `job`, `run.json` says which command made the run, and in which attempts of which job. A later
attempt takes a run by adding itself there, so no two of its commands take the same one.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mappo.errors import RunError, listing, warn
from mappo.run import record
from mappo.run.locks import try_lock
from mappo.run.signatures import canonical, sign
from mappo.system.attempts import Attempt

LOCK_SECONDS = 120  # for the trainer of an earlier attempt to notice that it is over
# How the variables start that a scheduler sets anew for each attempt.
_PER_ATTEMPT = ("SLURM", "SRUN_", "TORCHELASTIC_", "MASTER_", "HOSTNAME", "TMPDIR")


@dataclass(frozen=True)
class JobMark:
    command: str  # a checksum of all that it asks for
    environment: str  # a checksum of each variable, which tells equal commands apart
    attempts: tuple[Attempt, ...]
    folder: str = ""  # its name, which a copy of the run does not have
    scripted: bool = False  # its script has changed it, or gone through it update by update

    @classmethod
    def of(cls, command: object, attempt: Attempt) -> "JobMark":
        return cls(_checksum(command), " ".join(sorted(_variables().values())), (attempt,))

    @classmethod
    def read(cls, run: Path) -> "JobMark | None":
        with suppress(ValidationError):
            mark = _MARK.validate_python(record.entries(run).get("job"))
            return mark if mark.attempts and mark.folder == run.resolve().name else None
        return None

    def entry(self, run: Path) -> dict[str, Any]:
        return {"job": asdict(replace(self, folder=run.resolve().name))}


_MARK = TypeAdapter(JobMark)


def left_by(attempt: Attempt, folders: Iterable[Path]) -> dict[Path, JobMark]:
    """The runs among `folders` that earlier attempts of this job have left."""
    if not (attempt.requeues or attempt.workers):  # which spares most jobs a look at every run
        return {}
    runs = (x for x in folders if os.path.exists(x / record.CONFIG))
    marks = {run: mark for run in runs if (mark := JobMark.read(run))}
    known = [x for mark in marks.values() for x in mark.attempts]
    return {
        run: mark
        for run, mark in marks.items()
        if attempt.restarts(mark.attempts[-1])
        and not any(x.took_number_of(mark.attempts[-1]) for x in known)
    }


def take_run(own: JobMark, same: dict[Path, JobMark]) -> Path | None:
    """Of the runs that equal commands began, that of this one."""
    # A script starts its commands in the same order every time, unless it starts them together.
    runs = sorted(same, key=lambda run: (_distance(same[run], own), same[run].attempts[0].time))
    taken = next((run for run in runs if _take(run, same[run], own.attempts[-1])), None)
    if taken and (names := _changed_variables(same[taken])):
        note = (
            f"This job goes on with {taken}, though these environment variables have changed: "
            f"{listing(names)}. If they make it another experiment, give each its own name."
        )
        warn([note])
    return taken


def _take(run: Path, mark: JobMark, attempt: Attempt) -> bool:
    """False if another command was quicker."""
    deadline = time.monotonic() + LOCK_SECONDS
    while JobMark.read(run) == mark:
        with _locked(run) as ours:
            if ours and JobMark.read(run) == mark:
                record.add(run, replace(mark, attempts=(*mark.attempts, attempt)).entry(run))
                return True
        if time.monotonic() > deadline:
            raise RunError(
                f"This job was started again, but after {LOCK_SECONDS} s another trainer is still "
                f"writing to its run. Stop that trainer, then go on with --resume {run}."
            )
        time.sleep(0.1)
    return False


@contextmanager
def _locked(run: Path) -> Iterator[bool]:
    lock = try_lock(run)
    try:
        yield lock is not None
    finally:
        if lock:
            lock.release()


def _variables() -> dict[str, str]:
    """A checksum of each, by name."""
    secret = sign("environment")  # so that a run which is shared gives no value away
    return {k: _checksum([secret, k, x])[:6] for k, x in os.environ.items()} if secret else {}


def _changed_variables(earlier: JobMark) -> list[str]:
    before = earlier.environment.split()
    changed = (name for name, checksum in _variables().items() if checksum not in before)
    return sorted(name for name in changed if not name.startswith(_PER_ATTEMPT))


def _distance(one: JobMark, other: JobMark) -> int:
    return len(set(one.environment.split()) ^ set(other.environment.split()))


def _checksum(content: object) -> str:
    return sha256(canonical(content)).hexdigest()
