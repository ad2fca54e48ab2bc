"""What a sweep consists of, and the folder that belongs to it."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mappo.config import Config, parse_overrides
from mappo.config.keys import run_of
from mappo.errors import UsageError
from mappo.studies.grid import read_axes
from mappo.studies.runs import MANIFEST, flat_settings, switched_off, value_text

MOST_RUNS = 1000
LONGEST_NAME = 80
LOCK = ".lock"

Point = tuple[str, ...]  # one `key=value` for each key of the grid


@dataclass(frozen=True)
class Variant:
    """One point of the grid, for any seed."""

    name: str  # of its folder; empty without a grid
    label: str  # its words, as typed
    config: Config


@dataclass(frozen=True)
class Sweep:
    folder: Path
    keys: list[str]  # those that the grid varies
    variants: list[Variant]
    seeds: range

    def run_folder(self, variant: Variant, seed: int) -> Path:
        return self.folder / variant.name / f"seed-{seed}"


def plan_sweep(words: Sequence[str], grid: Sequence[str], seeds: int, out: str | None) -> Sweep:
    """`words` are those of `mappo train`. Nothing is written."""
    axes = read_axes(grid)
    runs = seeds * prod(len(axis.words) for axis in axes)
    if runs > MOST_RUNS:
        raise UsageError(
            f"This sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}. Use fewer seeds or "
            "values, or split it."
        )
    words = [*words, *(axis.words[0] for axis in axes if len(axis.words) == 1)]
    axes = [axis for axis in axes if len(axis.words) > 1]
    keys, points = [axis.key for axis in axes], list(product(*(axis.words for axis in axes)))
    configs = [Config.load(*words, *sorted(point, key=_removes_callback)) for point in points]
    if run_of(configs[0]):
        from mappo.run.trust import with_found_files  # which imports torch

        configs = [with_found_files(config) for config in configs]
    if any(config.run_dir for config in configs):
        raise UsageError("A sweep names its run folders itself. Replace run_dir with --out DIR.")
    _refuse_idle_keys(keys, configs)
    points, configs = _distinct(keys, points, configs)

    first = 0 if configs[0].seed == "auto" else configs[0].seed
    configs[0].replace({"seed": first + seeds - 1})  # the last seed must be in range too
    texts = [_point_text(config, keys) for config in configs]
    if len(set(map(tuple, texts))) < len(texts):  # a value such as {a: 1, b: 2} sets several keys
        texts = [[*text, _digest(_given(x))[:8]] for text, x in zip(texts, configs, strict=True)]
    names = _folder_names(texts)
    variants = [
        Variant(name, " ".join(point), config.replace({"seed": "auto"}))
        for name, point, config in zip(names, points, configs, strict=True)
    ]
    folder = Path(out).expanduser() if out else _default_folder(variants)
    if not out and not folder.exists() and configs[0].trust:  # it may go on with another's sweep
        plain = _default_folder([replace(x, config=_without_trust(x.config)) for x in variants])
        folder = plain if plain.exists() else folder
    sweep = Sweep(folder, keys, variants, range(first, first + seeds))
    _refuse_another(sweep)
    return sweep


@contextmanager
def claimed(sweep: Sweep) -> Iterator[None]:
    """Make the folder, and keep a second sweep out of it meanwhile."""
    lock = FileLock(sweep.folder / LOCK)
    try:
        sweep.folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another sweep is running in {sweep.folder}. Let it end first.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to {sweep.folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        _refuse_another(sweep)  # again, now that nobody else can be starting there
        if not (sweep.folder / MANIFEST).exists():
            manifest = {"format": 1, "grid": sweep.keys, "variants": _settings(sweep)}
            (sweep.folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        yield
    finally:
        lock.release()


def _settings(sweep: Sweep) -> dict[str, dict[str, str]]:
    return {variant.name: flat_settings(variant.config) for variant in sweep.variants}


def _removes_callback(word: str) -> bool:
    """Such a word goes last, since an argument after it would bring back half a callback."""
    changes = parse_overrides([word]).items()
    return any(re.fullmatch(r"callbacks(\.[^.]+)?", key) and not x for key, x in changes)


def _refuse_idle_keys(keys: Sequence[str], configs: Sequence[Config]) -> None:
    for name in set.intersection(*(set(switched_off(config)) for config in configs)):
        for key in keys:
            if key.startswith(f"callbacks.{name}."):
                raise UsageError(
                    f"--grid varies {key}, but that callback is switched off in every run. Set "
                    f"callbacks.{name}.id=file.py:Class, or drop the key."
                )


def _distinct(
    keys: Sequence[str], points: Sequence[Point], configs: Sequence[Config]
) -> tuple[list[Point], list[Config]]:
    """Points that differ only in a callback that is off are one. Any other repeat is refused."""
    kept: dict[str, tuple[Point, Config]] = {}
    for point, config in zip(points, configs, strict=True):
        off = tuple(f"callbacks.{name}.kwargs" for name in switched_off(config))
        used = tuple(x for x, key in zip(point, keys, strict=True) if not key.startswith(off))
        settings = _digest(flat_settings(config))
        if settings not in kept:
            kept[settings] = used, _without_off(config)
        elif used == point:
            first, _ = kept[settings]
            raise UsageError(
                f"--grid gives one config twice: {' '.join(first)}, and {' '.join(point)}."
            )
    return [point for point, _ in kept.values()], [config for _, config in kept.values()]


def _without_off(config: Config) -> Config:
    """As if the callbacks that are switched off had never been named."""
    if not (off := switched_off(config)):
        return config
    given = config.model_dump(exclude_unset=True)
    used = {name: x for name, x in given.pop("callbacks").items() if name not in off}
    return Config(**given, **({"callbacks": used} if used else {}))


def _without_trust(config: Config) -> Config:
    return Config(**config.model_dump(exclude_unset=True, exclude={"trust"}))


def _refuse_another(sweep: Sweep) -> None:
    folder, advice = sweep.folder, "Choose another --out, or delete it."
    try:
        if not folder.exists() or all(path.name == LOCK for path in folder.iterdir()):
            return
        stored = dict(json.loads((folder / MANIFEST).read_bytes())["variants"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(f"{folder} exists, and is not a sweep. Choose another --out.") from None
    wanted = _settings(sweep)
    if stored.keys() != wanted.keys():
        raise UsageError(f"{folder} holds a sweep over another grid. {advice}")
    known = flat_settings(Config())
    for name, now in wanted.items():
        for key in now | stored[name]:
            then = stored[name].get(key, known.get(key))  # a newer mappo may have more keys
            if then != now.get(key) and key != "trust":
                raise UsageError(
                    f"{folder} holds another sweep, in which {key} is {then or 'not set'}; here "
                    f"it is {now.get(key, 'not set')}. {advice}"
                )


def _default_folder(variants: Sequence[Variant]) -> Path:
    """It depends on the keys that were given, and not on the seeds."""
    configs = [variant.config for variant in variants]
    names = {config.name or re.split(r"[/:\\]", config.env.id or "")[-1] for config in configs}
    name = _safe(names.pop()).replace(".", "-")[:40] if len(names) == 1 else ""
    given = {variant.name: _given(variant.config) for variant in variants}
    return Path("runs", "-".join(filter(None, [name, "sweep", _digest(given)[:8]])))


def _given(config: Config) -> str:
    return value_text(config.model_dump(exclude_unset=True))


def _point_text(config: Config, keys: Sequence[str]) -> list[str]:
    found = []
    for key in sorted(keys):
        value: Any = config.model_dump()
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        found.append(f"{key}={value_text(value)}")
    return found


def _folder_names(points: Sequence[list[str]]) -> list[str]:
    """Readable where that is unambiguous, and otherwise with a hash at the end."""
    names = ["_".join(map(_safe, point))[:LONGEST_NAME].rstrip("._-") for point in points]
    uses = Counter(names)
    return [
        name if uses[name] == 1 else f"{name}-{_digest(point)[:8]}"
        for name, point in zip(names, points, strict=True)
    ]


def _safe(text: str) -> str:
    """Lower-case ASCII that no shell and no file system objects to."""
    return re.sub(r"[^a-z0-9._-]+", "-", text.lower()).strip("._-")


def _digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
