"""Run folders as a report reads them: whole or not, and without torch."""

import json
import os
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path

import numpy as np

from mappo.config import Config
from mappo.config.keys import revised
from mappo.config.roles import EXPERIMENT
from mappo.errors import UsageError
from mappo.run.record import RunRecord
from mappo.studies.manifest import Manifest
from mappo.studies.scores import SavedScore, read_score
from mappo.studies.statistics import final_and_best

METRICS = "metrics.jsonl"
TAIL_BYTES = 1 << 17


@dataclass(frozen=True)
class Series:
    """One metric of one run, at the updates that logged it."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Run:
    record: RunRecord
    swept: frozenset[str]  # the keys that its sweep varies
    steps: int
    seconds: float
    series: dict[str, Series]  # by group; under "" for a metric that belongs to none
    per_episode: dict[str, float]  # each `final/KEY` and `eval/final/KEY`, over the last updates
    logged: frozenset[str]  # the names of all its metrics
    damaged: bool  # whether some lines of its metrics could not be read
    score: SavedScore | None

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def config(self) -> Config:
        """As it trained."""
        return self.record.config

    @property
    def edited(self) -> list[str]:
        """The keys of its experiment for which its config.yaml now gives other values."""
        if self.record.unreadable or self.record.lost:
            return ["every key"]
        return list(self.record.edits(EXPERIMENT))

    @property
    def stopped(self) -> bool:
        """Whether `trainer.stop()` ended it."""
        return self.record.stopped_at == self.steps

    @property
    def finished(self) -> bool:
        return self.stopped or self.steps >= self.config.steps


def read_run(folder: Path, metric: str = "return") -> Run:
    """`metric` is a whole name, such as `kl/agent`, or `kl` for that of every group."""
    points: dict[str, list[tuple[float, float, float]]] = {}
    per_episode: dict[str, list[float]] = {}
    logged: set[str] = set()
    steps, seconds, damaged = 0, 0.0, False
    try:
        with (folder / METRICS).open("rb") as file:
            for line in file:
                if not (row := _row(line)):
                    damaged |= line.endswith(b"\n")  # if not, it may be being written
                    continue
                steps, seconds = int(row["env_steps"]), row["seconds"]
                logged.update(row)
                for name, value in row.items():
                    if name == metric or name.startswith(f"{metric}/"):
                        group = name[len(metric) + 1 :]
                        points.setdefault(group, []).append((steps, seconds, value))
                    if name.startswith(("final/", "eval/final/")):
                        per_episode.setdefault(name, []).append(value)
    except OSError as error:
        raise UsageError(f"Cannot read {folder / METRICS}: {error.strerror}.") from None
    sweep, record = _sweep_around(folder), RunRecord.read(folder)
    # A run may be renamed in its file, and a resume writes a new total there first.
    config = revised(record.config, record.written.model_dump(include={"name", "steps"}))
    in_code = {} if sweep and record.in_code is None else record.in_code  # a sweep gives none
    return Run(
        record=replace(record, config=config, in_code=in_code),
        swept=sweep.varied() if sweep else frozenset(),
        steps=steps,
        seconds=seconds,
        series={group: Series(*np.array(rows, float).T) for group, rows in points.items()},
        per_episode={k: final_and_best(np.array(x, float))[0] for k, x in per_episode.items()},
        logged=frozenset(logged),
        damaged=damaged,
        score=read_score(folder, steps),
    )


def last_row(folder: Path) -> dict[str, float]:
    """The newest whole update of a run that may be writing now. Empty before the first."""
    try:
        with (folder / METRICS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return next(filter(None, map(_row, reversed(file.readlines()))), {})
    except OSError:
        return {}


def _row(line: bytes) -> dict[str, float]:
    """Empty for a line that a crash tore."""
    try:
        items = json.loads(line).items()
        row = {name: x for name, x in items if isinstance(x, int | float) and isfinite(x)}
    except (ValueError, AttributeError, OverflowError):
        return {}
    return row if "env_steps" in row and "seconds" in row else {}


def _sweep_around(run: Path) -> Manifest | None:
    """Without a grid, its manifest lies beside the seeds."""
    parent = run.resolve().parent
    return Manifest.read(parent) or Manifest.read(parent.parent)
