"""A run's folder: claimed by one trainer at a time, and never overwritten."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakSet

from filelock import FileLock, Timeout

from mappo.errors import UsageError
from mappo.groups import letters
from mappo.run import record
from mappo.run.atomic import PARTIAL, write_atomically
from mappo.run.record import CONFIG, RECORD

LOCK = ".lock"
_SIGNS_OF_A_RUN = (CONFIG, "metrics.jsonl", "checkpoints", "policy.safetensors")
_held: WeakSet["RunFolder"] = WeakSet()  # by this process


class RunFolder:
    """Holds the folder's lock until `close`. The system frees it if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path, self._resolved = path, path.resolve()
        self._lock = FileLock(path / LOCK, thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            if any(x._lock.is_locked and x._resolved == path.resolve() for x in _held):
                raise UsageError(
                    f"Another trainer is writing to {path}, in this very process. Go on with that "
                    "trainer, or call its close() first. If you no longer have it, restart Python."
                ) from None
            raise UsageError(
                f"Another trainer is writing to {path}. Stop it first, or choose another run_dir."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {path}: {error.strerror}.") from None
        _held.add(self)
        for leftover in path.glob(f"checkpoints/*.safetensors{PARTIAL}"):  # of a killed save
            leftover.unlink()

    @classmethod
    def create(cls, run_dir: str | None, name: str) -> "RunFolder":
        try:
            path = Path(os.path.expanduser(run_dir)) if run_dir else _next_free(name)
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"Cannot create the run folder {error.filename}: {error.strerror}. Choose another "
                "run_dir."
            ) from None
        folder = cls(path)
        try:
            refuse_existing(str(path))  # again, now that nobody else can be starting there
        except UsageError:
            folder.close()
            raise
        return folder

    def record(self, config_text: str, entries: Mapping[str, object]) -> None:
        # The config comes last: from the moment that the folder holds a run, it can be resumed.
        record.write(self.path, entries)
        write_atomically(self.path / CONFIG, config_text.encode())

    def close(self) -> None:
        self._lock.release()


def refuse_existing(run_dir: str | None) -> None:
    path = Path(os.path.expanduser(run_dir or ""))
    # Our own run.json alone is what a start leaves that was killed at once.
    signs = (*_SIGNS_OF_A_RUN, *[RECORD] * ("signature" not in record.entries(path)))
    if run_dir and any(os.path.lexists(path / name) for name in signs):
        raise UsageError(
            f"{run_dir} already holds a run. Continue it with --resume, or choose another run_dir."
        )


def find_run(path: str | Path) -> Path:
    """The run folder that `path` is, or lies in."""
    path = Path(os.path.expanduser(path))
    for folder in (path, path.parent, path.parent.parent) if os.path.isfile(path) else (path,):
        if os.path.isfile(folder / CONFIG) or any(folder.glob("checkpoints/step-*.safetensors")):
            return folder
    runs = sorted(found.parent.as_posix() for found in path.parent.glob(f"*/{CONFIG}"))
    nearby = f" Runs beside it: {', '.join(runs[-5:])}." if runs else ""
    raise UsageError(f"{path} is not a run folder: it has no {CONFIG}.{nearby}")


def _next_free(name: str) -> Path:
    name = re.sub(rf"[^{letters(name)}.-]+", "_", name).strip("._")[:100]
    # A file system counts a name's length in bytes.
    runs, name = Path("runs"), name.encode()[:240].decode(errors="ignore") or "run"
    runs.mkdir(exist_ok=True)
    found = (re.fullmatch(rf"{re.escape(name)}-(\d+)", path.name) for path in runs.iterdir())
    number = max((int(match[1]) for match in found if match), default=0) + 1
    while True:
        try:
            (runs / f"{name}-{number}").mkdir()
            return runs / f"{name}-{number}"
        except FileExistsError:  # another trainer was quicker
            number += 1
