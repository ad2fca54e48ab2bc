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

from mappo.errors import RunError
from mappo.run import record
from mappo.run.locks import try_lock
from mappo.run.signatures import canonical, sign
from mappo.system.attempts import Attempt

LOCK_SECONDS = 120  # for the trainer of an earlier attempt to notice that it is over


@dataclass(frozen=True)
class JobMark:
    command: str  # a checksum of all that it asks for
    environment: str  # a checksum of each variable, which tells equal commands apart
    attempts: tuple[Attempt, ...]
    folder: str = ""  # its name, which a copy of the run does not have

    @classmethod
    def of(cls, command: object, attempt: Attempt) -> "JobMark":
        secret = sign("environment")  # so that a run which is shared gives no value away
        variables = [_checksum([secret, *x])[:6] for x in os.environ.items()] if secret else []
        return cls(_checksum(command), " ".join(sorted(variables)), (attempt,))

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


def take_run(own: JobMark, left: dict[Path, JobMark]) -> Path | None:
    """The one that this command began."""
    same = [run for run, mark in left.items() if mark.command == own.command]
    # A script starts its commands in the same order every time, unless it starts them together.
    same.sort(key=lambda run: (_distance(left[run], own), left[run].attempts[0].time))
    return next((run for run in same if _take(run, left[run], own.attempts[-1])), None)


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


def _distance(one: JobMark, other: JobMark) -> int:
    return len(set(one.environment.split()) ^ set(other.environment.split()))


def _checksum(content: object) -> str:
    return sha256(canonical(content)).hexdigest()
