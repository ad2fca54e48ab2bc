"""Signing with a random key that stays in the user's home folder, as Jupyter does for notebooks."""

import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any


def sign(content: Any) -> str | None:
    """Of anything that JSON can hold. None where there is no home folder to keep a key in."""
    key = _key()
    return hmac.new(key, canonical(content), "sha256").hexdigest() if key else None


def is_signed(content: Any, signature: object) -> bool:
    return signature is not None and signature == sign(content)


def canonical(content: Any) -> bytes:
    return json.dumps(content, sort_keys=True, default=str).encode()


def _key() -> bytes | None:
    try:
        home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        path = Path(home) / "mappo" / "key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
                new.write(secrets.token_hex(32))
                new.flush()
                os.link(new.name, path)  # of runs that start together, the first one's key counts
        return path.read_bytes()
    except (OSError, RuntimeError):
        return None
