"""Whose code may a run folder name?

A run's config can name code: an environment, a model, a scripted player. Resuming or evaluating
your own run should just work, and opening a stranger's should run nothing. So each run is signed
with a random key that stays in its author's home folder, as Jupyter does for notebooks.
"""

import hmac
import json
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from mappo.adapters.ids import names_code
from mappo.config import Config
from mappo.errors import UsageError


def named_code(config: Config) -> dict[str, str]:
    """By key, everything in the config that would import code."""
    found = {f"model.{k}": getattr(config.model, k) for k in ("encoder", "actor", "critic")}
    found |= {f"fixed.{k}": how for k, how in config.fixed.items() if ":" in how or config.trust}
    if config.env.id and names_code(config.env.id):
        found["env.id"] = config.env.id
    return {key: value for key, value in found.items() if value}


def signature(config: Config) -> str | None:
    if not (code := named_code(config)) or not (key := _key()):
        return None
    text = json.dumps([code, config.env.kwargs], sort_keys=True, default=str)
    return hmac.new(key, text.encode(), "sha256").hexdigest()


def require_trust(run: Path, config: Config, vouched: Iterable[str]) -> None:
    """Refuse code that someone else's run names, unless the caller `vouched` for those keys."""
    unvouched = {k: name for k, name in named_code(config).items() if k not in set(vouched)}
    if not unvouched:
        return
    with suppress(OSError, ValueError, KeyError, TypeError):
        signed = json.loads((run / "run.json").read_bytes())["signature"]
        if signed is not None and signed == signature(config):
            return
    names = ", ".join(f"{key}={name!r}" for key, name in unvouched.items())
    raise UsageError(
        f"{run} names code to import ({names}), and was not started with it by this user on this "
        "machine. If you trust it, add --trust (in Python, trust=True)."
    )


def _key() -> bytes | None:
    """None where there is no home folder to keep one in."""
    try:
        home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        path = Path(home) / "mappo" / "key"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # runs that start together must get one key
            if not path.exists() or not path.stat().st_size:
                path.touch(0o600)
                path.write_text(secrets.token_hex(32))
            return path.read_bytes()
    except (OSError, RuntimeError):
        return None
