"""From keys and values as they were given to checked settings, or to a message that helps."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeAlias

from pydantic import BaseModel, ValidationError

from mappo.config.documents import MAX_DEPTH, LinedDict
from mappo.config.foreign import FOREIGN
from mappo.config.scalars import Bare, is_null
from mappo.config.section import Key, keys_of
from mappo.config.values import PLAIN_VALUES
from mappo.errors import UsageError

Keys: TypeAlias = Mapping[str, Key]


@dataclass(frozen=True)
class Setting:
    path: tuple[str, ...]  # a key, or an entry of one, such as env.kwargs.N
    value: Any
    line: int | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)


def read_settings(given: Mapping[Any, Any], keys: Keys, file: str | None = None) -> list[Setting]:
    """Check a mapping of sections, keys and dotted keys, in which nothing may be set twice."""
    settings = sorted(_walk(given, keys, (), file), key=lambda setting: len(setting.path))
    seen: dict[tuple[str, ...], Setting] = {}
    for setting in settings:
        for end in range(1, len(setting.path) + 1):
            if other := seen.get(setting.path[:end]):
                first, second = sorted([other.line or 0, setting.line or 0])
                also = f", first on line {first}" if file else ""
                raise _error(f"{other.name} is given twice{also}. Keep one.", file, second)
        if setting.value != {}:
            seen[setting.path] = setting
    return settings


def apply(settings: Iterable[Setting], tree: dict[str, Any]) -> dict[str, Any]:
    """Write settings into nested dicts. Each takes the place of whatever stood at its path."""
    for setting in settings:
        node = tree
        for name in setting.path[:-1]:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[setting.path[-1]] = deepcopy(setting.value)
    return tree


def find(parts: Iterable[str], keys: Keys) -> tuple[tuple[str, ...], Key | None]:
    """A dotted name's path in our spelling, and its `Key` if it is a key or an entry of one."""
    path: tuple[str, ...] = ()
    key: Key | None = None
    for part in parts:
        if key is None:
            path += (part.strip().lower().replace("-", "_"),)
            key = keys.get(".".join(path))
        elif key.is_dotted and part:
            path = (*path[:-1], f"{path[-1]}.{part}")
        else:
            path += (part.strip().lower().replace("-", "_") if key.section else part,)
            key = key.part(path[-1]) if part else None
    return path, key


def _walk(
    given: Mapping[Any, Any], keys: Keys, section: tuple[str, ...], file: str | None
) -> Iterator[Setting]:
    for name, value in given.items():
        line = given.lines[name] if isinstance(given, LinedDict) else None
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        path, key = find([*section, *str(name).split(".")], keys)
        if len(path) > MAX_DEPTH:
            raise _error(f"A key nests deeper than {MAX_DEPTH} levels, the limit.", file, line)
        dotted = ".".join(path)
        if (
            key
            and (key.section or dotted in ("callbacks", "per_group"))
            and isinstance(value, Mapping)
            and value
        ):
            yield from _walk(value, keys, path, file)
        elif (
            file and key and key.entry and dotted in keys and isinstance(value, LinedDict) and value
        ):
            # Each entry is a setting, so that it has a line and dotted entries can stand beside it.
            for part, item in value.items():
                entry = Setting((*path, str(part)), item, value.lines[part])
                yield _checked(entry, key.entry, file)
        elif key:
            yield _checked(Setting(path, value, line), key, file)
        elif not (inside := [other for other in keys if other.startswith(dotted + ".")]):
            raise _error(_unknown(path, value, keys), file, line)
        elif isinstance(value, Mapping):
            yield from _walk(value, keys, path, file)
        elif not is_null(value):
            problem = f"{dotted} is a section, but was given {_shown(value)}. "
            raise _error(problem + f"Set its keys, such as {inside[0]}.", file, line)


def _checked(setting: Setting, key: Key, file: str | None) -> Setting:
    try:
        return Setting(setting.path, key.read(setting.value), setting.line)
    except ValidationError:
        problem = f"{setting.name} must be {key.accepts}, but is {_shown(setting.value)}."
        words = {option for option in key.options if " " not in option} - {"text", "null"}
        if close := get_close_matches(str(setting.value)[:40].lower(), words, 1):
            problem += f" Did you mean {close[0]}?"
        elif PLAIN_VALUES in key.accepts:
            problem += " For other objects, give the trainer a function that makes the environment."
        raise _error(problem, file, setting.line) from None


def _unknown(path: tuple[str, ...], value: Any, keys: Keys) -> str:
    name = ".".join(path)
    problem = f"Unknown key {name[:80] or repr(name)}."
    inner = [str(part).lower() for part in value] if isinstance(value, Mapping) else []
    if foreign := [FOREIGN[part] for part in (*path, *inner) if part in FOREIGN]:
        return f"{problem} {foreign[0]}"
    if (parent := find(path[:-1], keys)[1]) and parent.section:
        inside = list(keys_of(parent.section))
        close = get_close_matches(path[-1][:80], inside, 1, cutoff=0.8)
        return f"{problem} " + (
            f"Did you mean {close[0]}?"
            if close
            else f"{'.'.join(path[:-1])} has {', '.join(inside)}."
        )
    if owners := [key for key in keys if name.startswith(key + ".")]:
        return f"{problem} {owners[0]} takes {keys[owners[0]].accepts}."
    last = {key: key.rpartition(".")[2] for key in keys}
    sections = {key.partition(".")[0] for key in keys}
    alike = get_close_matches(path[-1][:80], last.values(), 1, cutoff=0.7)
    close = (
        [key for key in keys if last[key] == path[-1]]
        or [key for key in keys if key.startswith(name + "_")]
        or get_close_matches(name[:80], {*keys, *sections}, 1, cutoff=0.75)
        or [key for key in keys if last[key] in alike]
        or get_close_matches(path[0][:80], sections - {path[0]}, 1, cutoff=0.65)
    )
    advice = f"Did you mean {' or '.join(close)}?" if close else "`mappo train --help` lists them."
    if path[0] == "env" and len(path) == 2 and path[1] not in last.values():
        advice += " Arguments of the environment go under env.kwargs."
    return f"{problem} {advice}"


def _shown(value: Any) -> str:
    if isinstance(value, Bare) and len(value) <= 60 and value.isprintable():
        return value or "empty"
    return reprlib.repr(dict(value) if isinstance(value, LinedDict) else value)


def _error(problem: str, file: str | None, line: int | None) -> UsageError:
    return UsageError(f"{file}, line {line}: {problem}" if file else problem)
