"""What every kind of environment says of `env.signals` that are wrong or missing."""

from collections.abc import Iterable
from typing import Any

from mappo.adapters.space_error import SpaceError


def not_a_signal(name: str, got: str) -> SpaceError:
    cure = "Give each number a key of its own, or take this key out of env.signals."
    return SpaceError(name, "a signal is one number per agent", got, cure)


def never_came(key: str, source: str, known: Iterable[Any]) -> str:
    names = sorted(map(repr, known))
    others = f"The keys there are {', '.join(names[:20])}." if names else "There are no keys there."
    return f"env.signals: {key!r} has not come in {source}, and is 0 until it does. {others}"
