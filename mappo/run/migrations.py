"""What earlier releases stored, brought to today's form. No other file knows their formats."""

import json
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from mappo.config import Config
from mappo.config.flat import settings
from mappo.config.roles import Role
from mappo.errors import UsageError
from mappo.run.record import RunRecord
from mappo.run.signatures import canonical, is_signed


def signed_settings(run: Path, entries: dict[str, Any]) -> list[tuple[str, Any]]:
    """What the signature of a run of formats 1 to 3 vouches for, as keys and values.

    These signed only import strings and their arguments, and nothing if the run had none.
    """
    with suppress(KeyError, UsageError):
        config = RunRecord.read(run).written
        code = settings(config, Role.CODE)
        named = {k: x for k, x in code.items() if ".kwargs." not in k and ":" in str(x)}
        if "files" in entries:
            names, content = entries["code"], [entries[k] for k in ("code", "files", "arguments")]
            if not is_signed(content, entries["signature"]):
                return []
            whole = entries["arguments"] == _arguments_checksum(config)
        else:  # formats 1 and 2 signed the config itself, and under `trust` all its opponents
            opponents = {f"fixed.{name}": how for name, how in config.fixed.items()}
            forms = ([x, config.env.kwargs] for x in (named, named | opponents))
            if not any(is_signed(content, entries["signature"]) for content in forms):
                return []
            names, whole = list(named.values()), True
        kept = [(k, x) for k, x in code.items() if whole and (k not in named or x in names)]
        return kept + [("model", name) for name in names]
    return []


def sweep_settings(stored: dict[str, str]) -> dict[str, str]:
    """A variant's settings in a `sweep.json` of format 1, which also listed what sets nothing."""
    idle = re.compile(
        r"trust=.*|(env\.shaping|per_group)=\{\}"
        r"|per_group\.[^.]+(\.ppo|\.model|\.frozen)?=(null|false|\{\})"
    )
    return {key: text for key, text in stored.items() if not idle.fullmatch(f"{key}={text}")}


def _arguments_checksum(config: Config) -> str:
    callbacks = {name: x.kwargs for name, x in config.callbacks.items() if x and x.id}
    arguments = {"env": config.env.kwargs, "eval": config.eval.env.kwargs, "callbacks": callbacks}
    return sha256(canonical(json.loads(json.dumps(arguments)))).hexdigest()
