"""Keeps a run safe: logs each update, holds its last boundary, and writes that to disk."""

from dataclasses import replace
from pathlib import Path
from time import monotonic

from mappo.config import Config
from mappo.run import checkpoints
from mappo.run.checkpoints import Checkpoint
from mappo.run.folder import RunFolder
from mappo.run.metrics import MetricsLog


class Recorder:
    """Only rank 0 has one."""

    def __init__(self, folder: RunFolder, config: Config, boundary: Checkpoint) -> None:
        self.folder, self.keys = folder, config.checkpoint
        self.boundary = boundary  # a copy, so a failure mid-update still has a whole state to save
        self._saved: Checkpoint | None = None
        self._saved_at = monotonic()
        folder.record(config)
        self._log = MetricsLog(folder.path, boundary.counters.updates, config.to_yaml())

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def due(self) -> bool:
        return monotonic() - self._saved_at >= self.keys.every_seconds

    def add(self, metrics: dict[str, float], video: bytes | None, boundary: Checkpoint) -> None:
        self._log.write(metrics, video)
        self.boundary = boundary

    def save(self, score: float | None = None) -> None:
        """Write the boundary, also as the best checkpoint if `score` beats the best so far."""
        if self.boundary is self._saved:
            return
        counters = self.boundary.counters
        best = score is not None and (counters.best is None or score > counters.best)
        if best:
            self.boundary = replace(self.boundary, counters=replace(counters, best=score))
        self._log.sync()
        checkpoints.save(self.path, self.boundary, self.keys.keep, best)
        self._saved, self._saved_at = self.boundary, monotonic()

    def close(self) -> None:
        self._log.close()
        self.folder.close()
