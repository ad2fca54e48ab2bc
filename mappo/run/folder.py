"""A run's folder: claimed by one trainer at a time, and never overwritten."""

import os
import re
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from mappo.errors import RunError, UsageError
from mappo.groups import letters
from mappo.run import record
from mappo.run.atomic import PARTIAL, write_atomically
from mappo.run.locks import try_lock
from mappo.run.record import CONFIG, RECORD

RUNS = Path("runs")  # where a run without a `run_dir` goes
_SIGNS_OF_A_RUN = (CONFIG, "metrics.jsonl", "checkpoints", "policy.safetensors")
_locked: weakref.WeakSet["RunFolder"] = weakref.WeakSet()  # by this process


class RunFolder:
    """One folder, wherever it is moved and whatever the working folder becomes."""

    def __init__(self, path: Path) -> None:
        self._given, self._found = path, path.absolute()
        self._inode: os.stat_result | None = path.stat()  # until it is closed
        self._handle = ExitStack()
        with suppress(OSError):  # while it is open, no later folder can get the same inode
            self._handle.callback(os.close, os.open(path, os.O_RDONLY))
        weakref.finalize(self, self._handle.close)
        self.lock()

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

    @property
    def path(self) -> Path:
        """The path as it was given, while that leads here."""
        if self._inode is None:
            return self._given if self._given.absolute() == self._found else self._found
        for path in (self._given, self._found):
            if self._is_at(path):
                return path
        for file in psutil.Process().open_files():  # its lock and its logs have moved with it
            if self._is_at(Path(file.path).parent):
                self._found = Path(file.path).parent
                return self._found
        raise RunError(
            f"The run folder {self._given} is gone, so nothing more is saved. If you moved it, "
            "resume it from there. In Python, trainer.policy.save(PATH) still keeps the policy."
        )

    def lock(self) -> None:
        path = self.path
        try:
            lock = try_lock(path)
        except OSError as error:
            raise UsageError(f"Cannot write to {path}: {error.strerror}.") from None
        if lock is None and any(other._is_at(path) for other in _locked):
            raise UsageError(
                f"Another trainer is writing to {path}, in this very process. Go on with that "
                "trainer, or call its close() first. If you no longer have it, restart Python."
            )
        if lock is None:
            raise UsageError(
                f"Another trainer is writing to {path}. Stop it first, or choose another run_dir."
            )
        self._lock = lock
        _locked.add(self)
        for leftover in path.glob(f"checkpoints/*.safetensors{PARTIAL}"):  # of a killed save
            leftover.unlink()

    def unlock(self) -> None:
        _locked.discard(self)
        self._lock.release()

    def record(self, config_text: str, entries: Mapping[str, object]) -> None:
        # The config comes last: from the moment that the folder holds a run, it can be resumed.
        record.write(self.path, entries)
        write_atomically(self.path / CONFIG, config_text.encode())

    def close(self) -> None:
        self.unlock()
        with suppress(RunError):
            self._found = self.path.absolute()
        self._inode = None
        self._handle.close()

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return self._inode is not None and os.path.samestat(self._inode, path.stat())
        return False


def holds_run(path: Path) -> bool:
    signs = list(_SIGNS_OF_A_RUN)
    if "signature" not in record.entries(path):  # ours alone is left by a start that was killed
        signs.append(RECORD)
    return any(os.path.lexists(path / name) for name in signs)


def refuse_existing(run_dir: str | None) -> None:
    if run_dir and holds_run(Path(os.path.expanduser(run_dir))):
        raise UsageError(
            f"{run_dir} already holds a run. Continue it with --resume or --continue (in Python, "
            "continue_run=True), or choose another run_dir."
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
    runs, name = RUNS, name.encode()[:240].decode(errors="ignore") or "run"
    runs.mkdir(exist_ok=True)
    found = (re.fullmatch(rf"{re.escape(name)}-(\d+)", path.name) for path in runs.iterdir())
    number = max((int(match[1]) for match in found if match), default=0) + 1
    while True:
        try:
            (runs / f"{name}-{number}").mkdir()
            return runs / f"{name}-{number}"
        except FileExistsError:  # another trainer was quicker
            number += 1
