"""Keeps a run safe: logs each update, holds its last boundary, and writes that to disk."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from mappo.config import Config
from mappo.config.keys import as_stored
from mappo.errors import RunError
from mappo.run import checkpoints, record
from mappo.run.checkpoints import Checkpoint
from mappo.run.device_failure import failure_error
from mappo.run.folder import RunFolder
from mappo.run.metrics import MetricsLog, loggable
from mappo.run.tensorboard import Histogram
from mappo.system import signals
from mappo.system.ranks import Ranks


class Recorder:
    """Every rank has one, and only that of rank 0 writes. A resumed run brings its `folder`."""

    boundary: Checkpoint  # a copy, so a failure mid-update still has a whole state to save

    def __init__(self, ranks: Ranks, folder: RunFolder | None = None) -> None:
        self.path: Path | None = None  # once it is open
        self._ranks, self._folder = ranks, folder
        self._log: MetricsLog | None = None
        self._saved: Checkpoint | None = None
        self._best: Checkpoint | None = None  # until it is written

    def open(
        self, config: Config, entries: Callable[[Path], Mapping[str, Any]], boundary: Checkpoint
    ) -> Path:
        """`entries` gives those of `run.json`, once the folder is known."""
        self.boundary, self._keys, self._saved_at = boundary, config.checkpoint, monotonic()
        self._saved_steps = boundary.counters.env_steps
        if not self._ranks.rank:
            with signals.deferred():
                self._folder = self._folder or RunFolder.create(config.run_dir, str(config.name))
                stored = as_stored(config)
                self._folder.record(stored.to_yaml(), entries(self._folder.path))
                self._log = MetricsLog(self._folder.path, boundary.counters, stored)
        self.path = Path(self._ranks.gather(str(self._folder.path) if self._folder else "")[0])
        return self.path

    @property
    def due(self) -> bool:
        return self._log is not None and monotonic() - self._saved_at >= self._keys.every_seconds

    def add(
        self,
        metrics: Mapping[str, Any],
        video: bytes | None,
        boundary: Checkpoint,
        score: float | None,
        histograms: Mapping[str, Histogram] | None = None,
    ) -> None:
        """The boundary is the best so far if it has a `score`, and no earlier one was higher."""
        if self._log:
            self._log.write(loggable(metrics), video, histograms)
        counters = boundary.counters
        if score is not None and (counters.best is None or score >= counters.best):
            boundary = self._best = replace(boundary, counters=replace(counters, best=score))
        self.boundary, self._saved = boundary, None  # or that copy would stay in memory

    def save(self) -> None:
        """Write the boundary, and the best one if that is new."""
        if not self._folder or not self._log or self.boundary is self._saved:
            return
        with signals.deferred():
            self._log.sync()
            checkpoints.save(self._folder.path, self.boundary, self._keys.keep, self._best)
            self._saved, self._best = self.boundary, None
            self._saved_at, self._saved_steps = monotonic(), self.boundary.counters.env_steps

    def note_stop(self) -> None:
        """The run was ended on purpose, so sweeps and reports take it as finished."""
        if self._folder:
            record.add(self._folder.path, {"stopped_at": self.boundary.counters.env_steps})

    def note_in_code(self, in_code: Mapping[str, str]) -> None:
        if self._folder and self.path:
            record.add(self._folder.path, {"in_code": in_code})

    def loss(self, failure: str) -> RunError:
        """Says what is lost now that the device, which holds the boundary, has failed."""
        if not self.path or self._ranks.rank:
            return failure_error(failure, None, 0, 0)
        done = self.boundary.counters.env_steps
        return failure_error(failure, self.path, self._saved_steps, done)

    def close(self) -> None:
        """Let go of the logs and the folder, without saving."""
        with ExitStack() as stack:
            for owned in (self._folder, self._log):
                if owned:
                    stack.callback(owned.close)
