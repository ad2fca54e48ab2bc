"""The declaration that a class or a function of ours may be replayed without its Python.

It holds for that very class. A subclass is other code, and does not inherit it.
"""

import sys
from types import FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# Each declared class and its module, with the members that they had before anyone could patch them.
AS_DECLARED: dict[type | ModuleType, dict[str, Any]] = {}
_DECLARED: set[Any] = set()


def replayable(code: T) -> T:
    """Declare that it reads no Python state but its attributes, and changes none of them."""
    _DECLARED.add(code)
    if isinstance(code, type):
        _DECLARED.update(x for x in vars(code).values() if isinstance(x, FunctionType))
        note_members(code)
    module = sys.modules[code.__module__]
    note_members(module)
    AS_DECLARED[module][getattr(code, "__name__", "")] = code  # it is not bound there yet
    return code


def is_replayable(code: object) -> bool:
    """Whether this class, function or method of a class was declared."""
    return isinstance(code, type | FunctionType) and code in _DECLARED


def note_members(*owners: type | ModuleType) -> None:
    """Keep the members that were not seen before, so that it shows if one is replaced."""
    for owner in owners:
        AS_DECLARED[owner] = dict(vars(owner)) | AS_DECLARED.get(owner, {})
