"""Run folders as a report reads them: whole or not, and without torch."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from mappo.config import Config
from mappo.errors import UsageError
from mappo.studies.scores import SavedScore, read_score

CONFIG, METRICS, MANIFEST = "config.yaml", "metrics.jsonl", "sweep.json"
DEEPEST = 3  # a folder of sweeps, their variants, and their seeds
TAIL_BYTES = 1 << 17


@dataclass(frozen=True)
class Series:
    """One metric of one run, at the updates that logged it."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    swept: tuple[str, ...]  # the keys that its sweep varies
    steps: int
    seconds: float
    series: dict[str, Series]  # by group; under "" for a metric that belongs to none
    logged: frozenset[str]  # the names of all its metrics
    score: SavedScore | None

    @property
    def finished(self) -> bool:
        return self.steps >= self.config.steps


def find_runs(paths: Iterable[str | Path]) -> list[Path]:
    """The runs that the paths are or hold, each once."""
    found: dict[Path, Path] = {}
    for path in (Path(os.path.expanduser(path)) for path in paths):
        if not path.is_dir():
            raise UsageError(f"There is no folder {path}. Give a run or a sweep.")
        runs = list(_runs_under(path, DEEPEST))
        if not runs:
            raise UsageError(f"{path} holds no run: there is no {CONFIG} with a {METRICS} in it.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def read_run(folder: Path, metric: str = "return") -> Run:
    """`metric` is a whole name, such as `kl/agent`, or `kl` for that of every group."""
    points: dict[str, list[tuple[float, float, float]]] = {}
    logged: set[str] = set()
    steps, seconds = 0, 0.0
    try:
        with (folder / METRICS).open("rb") as file:
            for row in filter(None, map(_row, file)):
                steps, seconds = int(row["env_steps"]), row["seconds"]
                logged.update(row)
                for name, value in row.items():
                    if name == metric or name.startswith(f"{metric}/"):
                        group = name[len(metric) + 1 :]
                        points.setdefault(group, []).append((steps, seconds, value))
    except OSError as error:
        raise UsageError(f"Cannot read {folder / METRICS}: {error.strerror}.") from None
    series = {group: Series(*np.array(rows, float).T) for group, rows in points.items()}
    config, score = Config.load(folder / CONFIG), read_score(folder, steps)
    return Run(folder, config, _swept(folder), steps, seconds, series, frozenset(logged), score)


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
    return dict(_flattened(tree, ""))


def value_text(value: Any) -> str:
    """As it could be typed. Unequal values give unequal text, and equal ones equal."""
    if isinstance(value, str):
        plain = value[:1].isalpha() and value not in ("true", "false", "null")
        return value if plain else json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        entries = sorted(f"{name}: {value_text(x)}" for name, x in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(value_text, value))}]"
    return json.dumps(value, default=str)


def _flattened(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in ("groups", "env.teams"):
            if value or key not in ("fixed", "env.kwargs"):
                yield from _flattened(value, f"{key}.") if value else [(key, "{}")]
        else:
            yield key, value_text(value)


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(folder / CONFIG) and os.path.isfile(folder / METRICS):
        yield folder
    elif depth:
        with suppress(OSError):
            for inner in sorted(path for path in folder.iterdir() if path.is_dir()):
                yield from _runs_under(inner, depth - 1)


def _row(line: bytes) -> dict[str, float]:
    """Empty for a line that a crash tore."""
    try:
        items = json.loads(line).items()
        row = {name: x for name, x in items if isinstance(x, int | float) and isfinite(x)}
    except (ValueError, AttributeError, OverflowError):
        return {}
    return row if "env_steps" in row and "seconds" in row else {}


def _swept(run: Path) -> tuple[str, ...]:
    try:
        return tuple(json.loads((run.resolve().parent.parent / MANIFEST).read_bytes())["grid"])
    except (OSError, ValueError, KeyError, TypeError):
        return ()
