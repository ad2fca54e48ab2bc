"""`metrics.jsonl`: one row per update, which TensorBoard's events mirror."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import isfinite
from pathlib import Path
from typing import Any

from mappo.config import Config
from mappo.errors import MappoWarning, UsageError
from mappo.run.atomic import write_atomically, writing
from mappo.run.checkpoints import Counters
from mappo.run.folder import RunFolder
from mappo.run.tensorboard import EventLog, Histogram, video_path

METRICS = "metrics.jsonl"
MOST_GAPS = 8  # that a warning names


class MetricsLog:
    """Opens at `counters`. Anything later came from work that no checkpoint holds."""

    def __init__(self, folder: RunFolder, counters: Counters, config: Config) -> None:
        self._folder, path = folder, folder.path / METRICS
        with writing(path):
            path.touch()
            end, rows = 0, {}
            for end, row in _rows(path, counters.env_steps):  # noqa: B007
                rows[int(row["env_steps"])] = row
            if len(rows) < counters.updates:
                warnings.warn(_gap_note(path, sorted(rows), counters), MappoWarning, stacklevel=2)
            os.truncate(path, end)
            self._events = EventLog(folder.path, config, rows, counters.env_steps)
            self._lines = path.open("ab", buffering=0)

    def write(
        self,
        metrics: Mapping[str, float],
        video: bytes | None = None,
        histograms: Mapping[str, Histogram] | None = None,
    ) -> None:
        if video is not None:
            path = video_path(self._folder.path, int(metrics["env_steps"]))
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            write_atomically(path, video)
        with writing(self._lines.name):
            line = json.dumps(metrics).encode() + b"\n"
            while line:
                line = line[self._lines.write(line) :]
            self._events.write(metrics, video, histograms or {})

    def sync(self) -> None:
        """Before a checkpoint, so that none is ever ahead of the logs."""
        with writing(self._lines.name):
            os.fsync(self._lines.fileno())
            self._events.sync()

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def loggable(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Plain finite numbers, since JSON has no others."""
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"The metric {name!r} is {value!r}. Log single numbers.") from None
    return {name: value for name, value in numbers.items() if isfinite(value)}


def _rows(path: Path, env_steps: int) -> Iterator[tuple[int, dict[str, float]]]:
    """Each readable row up to `env_steps`, with the offset at which its line ends."""
    with path.open("rb") as file:
        for line in file:
            try:
                row = loggable(json.loads(line))
                kept = row["env_steps"] <= env_steps and "seconds" in row
            except (ValueError, KeyError, AttributeError):  # torn by a crash, or edited
                continue
            if kept and line.endswith(b"\n"):
                yield file.tell(), row


def _gap_note(path: Path, steps: list[int], counters: Counters) -> str:
    gaps = [f"{first:,} to {last:,}" for first, last in _missing_steps(steps, counters)]
    named = ", ".join([*gaps[:MOST_GAPS], "..."] if len(gaps) > MOST_GAPS else gaps)
    return (
        f"{path} lacks {counters.updates - len(steps):,} of the run's {counters.updates:,} updates"
        f"{f': steps {named}' if gaps else ''}. Training is not affected, and TensorBoard keeps "
        "what it has of them, but a report has a gap there. If you have a copy of the file, put "
        "the missing lines back."
    )


def _missing_steps(steps: list[int], counters: Counters) -> list[tuple[int, int]]:
    """The first and last step of each stretch that has no row, given the steps that have one."""
    size, rest = divmod(counters.env_steps, counters.updates)
    alike = not rest and not any(step % size for step in steps)
    jumps = [after - before for before, after in pairwise([0, *steps])]
    gaps = []
    for i, (step, jump) in enumerate(zip(steps, jumps, strict=True)):
        if not alike:  # the number of ranks has changed, so only its neighbours tell a usual jump
            size = max(jumps[max(i - 1, 0) : i] + jumps[i + 1 : i + 2], default=jump)
        if jump > size:
            gaps.append((step - jump + 1, step - size))
    last = max(steps, default=0)
    if last < counters.env_steps:
        gaps.append((last + 1, counters.env_steps))
    return gaps
