"""A config as dotted keys, each with its role. This is the one way to list or compare settings."""

import json
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from mappo.config.keys import GLOB_KEYS, Config
from mappo.config.roles import EVERY_ROLE, Role
from mappo.config.section import Changes, Key, Section, keys_of
from mappo.config.settings import find


def settings(config: Config, roles: Role = EVERY_ROLE) -> dict[str, Any]:
    """The value of each key that has one of these roles, down to entries such as `env.kwargs.N`.

    What sets nothing is left out: a mapping with no entries, a callback that is switched off, and
    whatever a group does not have of its own.
    """
    found: dict[str, Any] = {}
    for name, key in keys_of(Config).items():
        value: Any = config
        for part in name.split("."):
            value = getattr(value, part)
        found |= {k: x for k, role, x in _entries(name, key, value) if role & roles}
    return found


def role_of(name: str) -> Role:
    """Of a dotted key, or of an entry at any depth of one. What is no key has no role."""
    parts, keys = name.split("."), keys_of(Config)
    found = (find(parts[:end], keys)[1] for end in range(len(parts), 0, -1))
    return next((key.role for key in found if key), Role(0))


def differences(one: Config, other: Config, roles: Role = EVERY_ROLE) -> list[str]:
    """The keys with one of these roles in which two configs differ."""
    ours, theirs = ({k: value_text(x) for k, x in settings(c, roles).items()} for c in (one, other))
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def given_keys(config: Config) -> list[str]:
    """Those that the command, its preset or its file sets."""

    def is_given(key: str) -> bool:
        *sections, name = key.split(".")
        return name in reduce(getattr, sections, config).model_fields_set

    return list(filter(is_given, keys_of(Config)))


def inherited(config: Config, roles: Role = EVERY_ROLE) -> dict[str, Any]:
    """The settings that come from the run that the config was read from, and not from the user."""
    origin = config._provenance
    found = settings(config, roles) if origin.run else {}
    return {key: value for key, value in found.items() if not origin.was_set(key)}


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


def _entries(name: str, key: Key, value: Any) -> Iterator[tuple[str, Role, Any]]:
    if key.section:
        for part, inner in keys_of(key.section).items() if _is_used(value) else ():
            own = getattr(value, part)
            if part in value.model_fields_set if isinstance(value, Changes) else own:
                yield from _entries(f"{name}.{part}", inner, own)
    elif isinstance(value, Mapping) and name not in GLOB_KEYS and (value or key.default == {}):
        for part, item in value.items():
            yield from _entries(f"{name}.{part}", key.part(str(part)) or key, item)
    else:
        yield name, key.role, value


def _is_used(section: Section | None) -> bool:
    return section is not None and getattr(section, "id", True) is not None
