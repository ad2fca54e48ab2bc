"""The list of keys, for `--help` and for the manual."""

import json
import textwrap
from typing import NamedTuple

from mappo.config.keys import Config
from mappo.config.roles import Role
from mappo.config.section import keys_of


class KeyRow(NamedTuple):
    key: str
    default: str  # as it would be typed
    accepts: str  # the type and the range
    help: str
    roles: str  # such as `task, changeable, code`


def key_table() -> list[KeyRow]:
    return [
        KeyRow(
            name,
            json.dumps(key.default).strip('"').replace(" ", ""),
            key.accepts,
            key.help,
            _roles(key.role),
        )
        for name, key in keys_of(Config).items()
    ]


def _roles(role: Role) -> str:
    """Those that a user meets."""
    return ", ".join(str(x.name).lower() for x in role & ~(Role.PLAY | Role.DERIVED))


def key_help(width: int = 100) -> str:
    """Each key with its default, its help and what it accepts, with a gap between sections."""
    rows = key_table()
    column = max(len(f"  {row.key}={row.default}  ") for row in rows)
    sections: dict[str, list[str]] = {}
    for row in rows:
        entry = textwrap.fill(
            f"{row.help} [{row.accepts}]",
            max(width, column + 30),
            initial_indent=f"  {row.key}={row.default}".ljust(column),
            subsequent_indent=" " * column,
        )
        sections.setdefault(row.key.rpartition(".")[0], []).append(entry)
    return "\n\n".join("\n".join(entries) for entries in sections.values())
