"""Finding the runs in some folders, and saying which could not be taken."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mappo.errors import UsageError
from mappo.run.record import CONFIG, RECORD
from mappo.studies.manifest import Manifest
from mappo.studies.notes import some
from mappo.studies.runs import METRICS, Run, read_run

DEEPEST = 3  # a folder of sweeps, their variants, and their seeds


def find_runs(paths: Iterable[str | Path]) -> tuple[list[Path], list[str]]:
    """The runs that the paths are or hold, each once, and notes on the folders left out."""
    found: dict[str, tuple[Path, str | None]] = {}
    for path in (Path(os.path.expanduser(path)) for path in paths):
        if not os.path.isdir(path):
            raise UsageError(f"There is no folder {path}. Give a run or a sweep.")
        folders = list(_search(path, DEEPEST))
        if all(why for _, why in folders):
            problem = f"{path} holds no run: there is no {CONFIG} with a {METRICS} in it."
            raise UsageError(" ".join([problem, *_left_out(folders)]))
        for folder, why in folders:
            real = os.path.realpath(folder)
            if real not in found or (found[real][1] and not why):
                found[real] = folder, why
    return [folder for folder, why in found.values() if not why], _left_out(found.values())


def read_runs(folders: Iterable[Path], metric: str) -> tuple[list[Run], list[str]]:
    """The runs that can be read, and a note on each of the others."""
    runs, notes = [], []
    for folder in folders:
        try:
            runs.append(read_run(folder, metric))
        except UsageError as error:
            notes.append(f"{folder} is left out. {error}")
    return runs, notes


def _search(folder: Path, depth: int) -> Iterator[tuple[Path, str | None]]:
    """Each run with None, and each folder that is left out with the reason."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        yield folder, f"the folder cannot be read ({error.strerror})"
        return
    names = {entry.name for entry in entries}
    inner = [x for x in entries if os.path.isdir(x) or _is_broken_link(x)]
    if {CONFIG, METRICS} <= names:
        yield folder, None
        for nested, why in (pair for x in inner for pair in _search(x, DEEPEST)):
            if not why:
                yield nested, "a run inside another run counts only if you name it"
        return
    if inner and not depth and not names & {CONFIG, METRICS, RECORD}:
        yield folder, f"the search ends {DEEPEST} folders deep, so name what lies deeper"
        return
    below = [pair for x in inner if depth for pair in _search(x, depth - 1)]
    yield from below
    if not below and (names & {CONFIG, METRICS, RECORD} or re.fullmatch(r"seed-\d+", folder.name)):
        yield folder, f"there is no {CONFIG if METRICS in names else METRICS}"
    sweep = Manifest.read(folder)
    for name in sweep.variants if sweep else ():
        if name and name not in names:
            yield folder / name, "the sweep has not started a run there"


def _is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def _left_out(folders: Iterable[tuple[Path, str | None]]) -> list[str]:
    reasons: dict[str, list[Path]] = {}
    for folder, why in folders:
        if why:
            reasons.setdefault(why, []).append(folder)
    return [f"Left out, as {why}: {some(paths)}." for why, paths in reasons.items()]
