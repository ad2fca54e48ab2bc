"""The settings in the user's own modules, carried into a worker, which imports those afresh.

A script may change `settings.ROUNDS` or `MyEnv.rounds` before it trains. Without this, the same run
would play one game in the trainer's process and another in its workers.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from numbers import Number
from pathlib import PurePath
from pickle import loads
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space

from mappo.errors import UsageError
from mappo.system.imports import own_file

MOST_BYTES, MOST_ITEMS = 1 << 26, 100_000  # what is larger is data, which a worker loads itself
_SCALARS = (type(None), Number, str, bytes, range, Enum, PurePath, np.generic, np.dtype, Space)

Name = tuple[str, ...]  # of a global, or of a class and its attribute
ModuleSettings = dict[str, dict[Name, bytes]]  # pickled values, by module and name


def module_settings() -> ModuleSettings:
    """Those of each module that is the user's own. What a script itself defines travels whole."""
    own = {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name != "__main__" and own_file(module)
    }
    found: ModuleSettings = {name: {} for name in own}
    for home, module in own.items():
        for name, value in _public_values(module):
            is_local = isinstance(value, FunctionType | type) and "<" in value.__qualname__
            made_by_import = is_local and value.__module__ == home
            if not made_by_import and _is_setting(value, own):
                found[home] |= {name: pickled} if (pickled := _pickled(value)) else {}
    return found


def _public_values(module: ModuleType) -> Iterator[tuple[Name, Any]]:
    for name, value in list(vars(module).items()):
        if not name.startswith("_"):
            yield (name,), value
        is_class = isinstance(value, type) and not issubclass(value, Enum)
        if is_class and value.__module__ == module.__name__:
            for key, member in vars(value).items():
                if not key.startswith("_") and not isinstance(member, FunctionType):
                    yield (name, key), member


def _is_setting(value: Any, own: dict[str, ModuleType], depth: int = 8) -> bool:
    """Plain data, and records of it. A generator, a file or a simulator stays the worker's own."""
    if isinstance(value, (*_SCALARS, FunctionType, type)):
        return True
    if isinstance(value, np.ndarray):
        return value.nbytes <= MOST_BYTES and not value.dtype.hasobject
    if isinstance(value, dict | list | tuple | set | frozenset):
        parts = value.values() if isinstance(value, dict) else value
    elif isinstance(value, Namespace | SimpleNamespace) or (
        (is_dataclass(value) or type(value).__module__ in {*own, "__main__"})
        and hasattr(value, "__dict__")
    ):
        parts = vars(value).values()
    else:
        return False
    small = depth > 0 and len(parts) <= MOST_ITEMS
    return small and all(_is_setting(part, own, depth - 1) for part in parts)


def _pickled(value: Any) -> bytes | None:
    with suppress(Exception):  # a closure may hold anything
        return cloudpickle.dumps(value)
    return None


class SettingsImporter:
    """In a worker: gives each module the trainer's settings, as soon as it has been imported."""

    def __init__(self) -> None:
        self._waiting: ModuleSettings = {}

    def expect(self, settings: ModuleSettings) -> None:
        self._waiting = settings
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self.apply)
        return spec

    def apply(self, home: str) -> None:
        for name, pickled in self._waiting.pop(home, {}).items():
            try:
                _assign(sys.modules[home], name, pickled)
            except Exception as error:
                raise UsageError(
                    f"A worker cannot take the value of {'.'.join((home, *name))} from your "
                    f"program ({type(error).__name__}: {error}). Pass it in env.kwargs, or set "
                    "rollout.workers=0."
                ) from None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, then: Callable[[str], None]) -> None:
        super().__init__(name, path)
        self._then = then

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._then(self.name)


def _assign(module: ModuleType, name: Name, pickled: bytes) -> None:
    owner = module if len(name) == 1 else getattr(module, name[0])
    old = vars(owner).get(name[-1])
    if name[-1] in vars(owner) and _pickled(old) == pickled:
        return
    new = loads(pickled)
    if type(old) is type(new) and isinstance(old, dict | set):  # others may hold the same object
        old.clear()
        old.update(new)
    elif type(old) is type(new) is list:
        old[:] = new
    else:
        setattr(owner, name[-1], new)
