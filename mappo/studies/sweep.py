"""What a sweep consists of, and the folder that belongs to it."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from mappo.config import Config, parse_overrides
from mappo.config.flat import differences, settings, value_text
from mappo.config.keys import run_of
from mappo.errors import UsageError, listing
from mappo.run import trust
from mappo.run.atomic import PARTIAL
from mappo.run.locks import LOCK, try_lock
from mappo.studies.grid import read_axes
from mappo.studies.manifest import FORMAT, MANIFEST, Manifest, variant_settings
from mappo.studies.output import writing_to

MOST_RUNS = 1000
LONGEST_NAME = 80
LOG = "log.txt"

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
    kept: list[str] = field(default_factory=list)  # stored values that are not today's defaults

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
        configs = [trust.with_found_files(config) for config in configs]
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
    return _continued(Sweep(folder, keys, variants, range(first, first + seeds)))


@contextmanager
def claimed(sweep: Sweep) -> Iterator[None]:
    """Make the folder, and keep a second sweep out of it meanwhile."""
    _refuse_links(sweep)
    with writing_to(sweep.folder):
        sweep.folder.mkdir(parents=True, exist_ok=True)
        lock = try_lock(sweep.folder)
    if lock is None:
        raise UsageError(f"Another sweep is running in {sweep.folder}. Let it end first.")
    try:
        if _is_unused(sweep.folder):
            Manifest.of(sweep.keys, {x.name: x.config for x in sweep.variants}).write(sweep.folder)
        _continued(sweep)  # again, now that nobody else can be starting there
        yield
    finally:
        lock.release()


def _continued(sweep: Sweep) -> Sweep:
    """The sweep with the defaults that its folder has stored. Refuses the folder of another."""
    folder, advice = sweep.folder, "Choose another --out, or delete it."
    if _is_unused(folder):
        return sweep
    if not (manifest := Manifest.read(folder)):
        raise UsageError(f"{folder} exists, and is not a sweep. Choose another --out.")
    if manifest.format > FORMAT:
        raise UsageError(f"{folder} holds a sweep of a newer mappo. Upgrade this one.")
    if manifest.variants.keys() != {variant.name for variant in sweep.variants}:
        raise UsageError(f"{folder} holds a sweep over another grid. {advice}")
    variants, kept = [], dict[str, Any]()
    for variant in sweep.variants:
        config = manifest.with_own_defaults(variant.name, variant.config)
        if difference := manifest.difference(variant.name, config):
            raise UsageError(f"{folder} holds another sweep, in which {difference}. {advice}")
        variants.append(replace(variant, config=config))
        kept |= {key: settings(config)[key] for key in differences(config, variant.config)}
    return replace(sweep, variants=variants, kept=[f"{k}={value_text(x)}" for k, x in kept.items()])


def _is_unused(folder: Path) -> bool:
    """Whether it holds at most what a start leaves that could write nothing."""
    try:
        names = {path.name for path in folder.iterdir()} - {LOCK, MANIFEST + PARTIAL}
        return not names or (names == {MANIFEST} and not (folder / MANIFEST).stat().st_size)
    except OSError:
        return not os.path.lexists(folder)


def _refuse_links(sweep: Sweep) -> None:
    """A link in the folder would choose where the sweep writes."""
    for variant, seed in product(sweep.variants, sweep.seeds):
        run, trusted = sweep.run_folder(variant, seed), variant.config.trust
        written = {sweep.folder / LOCK, run.parent, run, run / LOG} - {sweep.folder}
        if not trusted and (links := sorted(str(x) for x in written if x.is_symlink())):
            trust.refuse(sweep.folder, [f"the links {listing(links)}"])
        trust.refuse_links(run, trusted)


def _switched_off(config: Config) -> list[str]:
    """The callbacks that the config names and does not use. The experiment is one without them."""
    return [name for name, callback in config.callbacks.items() if not (callback and callback.id)]


def _removes_callback(word: str) -> bool:
    """Such a word goes last, since an argument after it would bring back half a callback."""
    changes = parse_overrides([word]).items()
    return any(re.fullmatch(r"callbacks(\.[^.]+)?", key) and not x for key, x in changes)


def _refuse_idle_keys(keys: Sequence[str], configs: Sequence[Config]) -> None:
    for name in set.intersection(*(set(_switched_off(config)) for config in configs)):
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
        off = tuple(f"callbacks.{name}.kwargs" for name in _switched_off(config))
        used = tuple(x for x, key in zip(point, keys, strict=True) if not key.startswith(off))
        digest = _digest(variant_settings(config))
        if digest not in kept:
            kept[digest] = used, _without_off(config)
        elif used == point:
            first, _ = kept[digest]
            raise UsageError(
                f"--grid gives one config twice: {' '.join(first)}, and {' '.join(point)}."
            )
    return [point for point, _ in kept.values()], [config for _, config in kept.values()]


def _without_off(config: Config) -> Config:
    """As if the callbacks that are switched off had never been named."""
    if not (off := _switched_off(config)):
        return config
    given = config.model_dump(exclude_unset=True)
    used = {name: x for name, x in given.pop("callbacks").items() if name not in off}
    return Config(**given, **({"callbacks": used} if used else {}))


def _without_trust(config: Config) -> Config:
    return Config(**config.model_dump(exclude_unset=True, exclude={"trust"}))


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
