"""Run folders as a report reads them: whole or not, and without torch."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from mappo.config import Config
from mappo.config.flat import differences, value_text
from mappo.config.keys import GLOB_KEYS, revised
from mappo.errors import UsageError
from mappo.run.record import RunRecord
from mappo.studies.scores import SavedScore, read_score
from mappo.studies.statistics import final_and_best

CONFIG, METRICS, RECORD, MANIFEST = "config.yaml", "metrics.jsonl", "run.json", "sweep.json"
TAIL_BYTES = 1 << 17
# Keys whose entries the user names. One without entries sets nothing.
_OPEN_MAPPING = re.compile(
    r"fixed|league\.others|callbacks|(env|eval\.env|callbacks\.[^.]+)\.kwargs"
)


@dataclass(frozen=True)
class Series:
    """One metric of one run, at the updates that logged it."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config  # as it trained
    edited: list[str]  # the keys for which its config.yaml now gives other values
    in_code: dict[str, str] | None  # what it was given in Python, by key; None if it does not say
    sources: dict[str, str] | None  # the SHA-256 of the user's files and of fixed opponents
    swept: tuple[str, ...]  # the keys that its sweep varies
    steps: int
    stopped: bool  # whether `trainer.stop()` ended it
    seconds: float
    series: dict[str, Series]  # by group; under "" for a metric that belongs to none
    per_episode: dict[str, float]  # each `final/KEY` and `eval/final/KEY`, over the last updates
    logged: frozenset[str]  # the names of all its metrics
    damaged: bool  # whether some lines of its metrics could not be read
    score: SavedScore | None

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
    edited = (
        ["every key"] if record.unreadable or record.lost else differences(config, record.written)
    )
    in_code = record.in_code
    return Run(
        folder=folder,
        config=config,
        edited=edited,
        in_code={} if sweep and in_code is None else in_code,  # a sweep gives nothing in code
        sources=record.sources,
        swept=tuple(map(str, grid)) if isinstance(grid := sweep.get("grid"), list) else (),
        steps=steps,
        stopped=stopped_at(folder) == steps,
        seconds=seconds,
        series={group: Series(*np.array(rows, float).T) for group, rows in points.items()},
        per_episode={k: final_and_best(np.array(x, float))[0] for k, x in per_episode.items()},
        logged=frozenset(logged),
        damaged=damaged,
        score=read_score(folder, steps),
    )


def stopped_at(folder: Path) -> int | None:
    """The steps at which `trainer.stop()` ended the run, unless it has been resumed since."""
    return _document(folder / RECORD).get("stopped_at")


def last_row(folder: Path) -> dict[str, float]:
    """The newest whole update of a run that may be writing now. Empty before the first."""
    try:
        with (folder / METRICS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return next(filter(None, map(_row, reversed(file.readlines()))), {})
    except OSError:
        return {}


def flat_settings(config: Config) -> dict[str, str]:
    """Every key but the seed and the folder, with its value as text."""
    tree = config.model_dump(exclude={"seed", "run_dir"})
    tree["callbacks"] = {
        k: x for k, x in tree["callbacks"].items() if k not in switched_off(config)
    }
    return dict(_flattened(tree, ""))


def switched_off(config: Config) -> list[str]:
    """The callbacks that the config names and does not use. The experiment is one without them."""
    return [name for name, callback in config.callbacks.items() if not (callback and callback.id)]


def _flattened(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in GLOB_KEYS:
            if value or not _OPEN_MAPPING.fullmatch(key):
                yield from _flattened(value, f"{key}.") if value else [(key, "{}")]
        else:
            yield key, value_text(value)


def _row(line: bytes) -> dict[str, float]:
    """Empty for a line that a crash tore."""
    try:
        items = json.loads(line).items()
        row = {name: x for name, x in items if isinstance(x, int | float) and isfinite(x)}
    except (ValueError, AttributeError, OverflowError):
        return {}
    return row if "env_steps" in row and "seconds" in row else {}


def _sweep_around(run: Path) -> dict[str, Any]:
    """The manifest of the sweep that made a run. Without a grid, it lies beside the seeds."""
    parent = run.resolve().parent
    return _document(parent / MANIFEST) or _document(parent.parent / MANIFEST)


def _document(file: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
