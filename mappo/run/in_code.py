"""Telling apart the environments, models and callbacks that a trainer is given as objects.

All that can be seen of one counts: its arguments, the settings that its code reads, and that code.
Only what it lists in an attribute `incidental` is left out.
"""

import inspect
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import partial
from hashlib import sha256
from types import FunctionType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mappo.run.function_source import function_source
from mappo.system.imports import is_own

MOST_LETTERS, DEEPEST = 60, 12  # of a value that is shown, and of one that is gone through
CONSTRUCTED_WITH = "_mappo_arguments"
_MORE_KEYWORDS = inspect.Parameter.VAR_KEYWORD
_CONSTANTS = (type(None), int, float, str, bytes, tuple, frozenset, range, Enum, np.generic)
_CONTAINERS = (dict, list, set, np.ndarray, Tensor)


@dataclass(frozen=True)
class Description:
    text: str  # a name with its arguments, such as `Bonus(weight=0.1)`
    variables: dict[str, str]  # what its code reads from around it, and under `code` a checksum


class KeepsArguments:
    """Notes what its constructor was called with, whatever that then does with it."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if cls.__init__ is object.__init__ and (args or kwargs):
            raise TypeError(f"{cls.__name__}() takes no arguments")
        self = super().__new__(cls)
        with suppress(TypeError, ValueError):  # the constructor itself names a wrong argument
            bound = constructor_signature(cls).bind(*args, **kwargs)
            bound.apply_defaults()
            reader, kinds = _Reader(_incidental(cls)), bound.signature.parameters
            given = {k: x for k, x in bound.arguments.items() if kinds[k].kind != _MORE_KEYWORDS}
            vars(self)[CONSTRUCTED_WITH] = reader.texts(given | bound.kwargs), reader.variables()
        return self


def constructor_signature(maker: Any) -> inspect.Signature:
    """Of a function or a class. That of a callback's class is not the one of `__new__` above."""
    if not (isinstance(maker, type) and issubclass(maker, KeepsArguments)):
        return inspect.signature(maker)
    if maker.__init__ is object.__init__:
        return inspect.Signature()
    return inspect.signature(partial(maker.__init__, None))


def name_of(part: Any) -> str:
    part = _unwrapped(part)
    name = getattr(part, "__qualname__", type(part).__qualname__).rpartition("<locals>.")[2]
    return re.sub(r"\W+", "_", name).strip("_")


def describe(part: Any) -> Description:
    """Of a class, a function or an instance."""
    reader = _Reader(_incidental(part))
    return Description(reader.call_text(part, DEEPEST), reader.variables())


def argument_text(*args: Any, **kwargs: Any) -> str:
    """What a method or an attribute was given."""
    reader = _Reader(())
    named = (f"{name}={text}" for name, text in reader.texts(kwargs).items())
    return ", ".join([*reader.texts(dict(enumerate(args))).values(), *named])


class _Reader:
    """Puts values into words, and on the way collects the code that they lead to."""

    def __init__(self, incidental: Iterable[str]) -> None:
        self._incidental = set(incidental)
        self._variables: dict[str, set[str]] = {}
        self._code: set[bytes] = set()
        self._visited: set[Any] = set()  # classes and functions
        self._inside: set[int] = set()  # the objects that are being described

    def variables(self) -> dict[str, str]:
        found = {name: " and ".join(sorted(x)) for name, x in sorted(self._variables.items())}
        return found | ({"code": _checksum(b"".join(sorted(self._code)))} if self._code else {})

    def texts(self, values: Mapping[Any, Any], depth: int = DEEPEST) -> dict[Any, str]:
        kept = (name for name in values if name not in self._incidental)
        return {name: self._text(values[name], depth) for name in kept}

    def call_text(self, part: Any, depth: int) -> str:
        words = [f"{name}={text}" for name, text in self._arguments(part, depth).items()]
        name, inner = name_of(part), _unwrapped(part)
        if isinstance(part, nn.Module) and any(part.children()):
            words.append(f"layers={_checksum(repr(part).encode())}")
        if getattr(inner, "__name__", "") == "<lambda>":
            name = _shortened(function_source(inner.__code__).text or name, "lambda")
        return f"{name}({', '.join(words)})" if words else name

    def _arguments(self, part: Any, depth: int) -> dict[Any, str]:
        if isinstance(part, partial):
            given = {f"_{i}": x for i, x in enumerate(part.args)} | part.keywords
            return self._arguments(part.func, depth) | self.texts(given, depth)
        if inspect.ismethod(part):
            return self._arguments(part.__self__, depth)
        if isinstance(part, FunctionType):
            self._read_functions([part], depth)
            parameters = inspect.signature(part).parameters.values()
            defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
            return self.texts(defaults, depth)
        self._read_class(part if isinstance(part, type) else type(part), depth)
        if isinstance(part, type):
            return {}
        texts, variables = getattr(part, "__dict__", {}).get(CONSTRUCTED_WITH, ({}, {}))
        for name, text in variables.items():
            self._variables.setdefault(f"arguments.{name}", set()).add(text)
        return texts | self.texts(_settings_of(part), depth)

    def _read_class(self, kind: type, depth: int) -> None:
        if kind in self._visited:
            return
        self._visited.add(kind)
        self._read_functions(_methods(kind), depth)
        changes = _changes(kind)
        for name, value in _own_members(kind).items():
            if name != "incidental" and not name.startswith("_"):
                by_owner = {x.partition(".")[0] for x in changes if x.endswith(f".{name}")}
                if not by_owner - {"self"}:  # or it is a counter that all instances share
                    self._note(name, value, depth, changed=bool(by_owner))

    def _read_functions(self, functions: list[FunctionType], depth: int) -> None:
        """What they change holds results or a state, and no settings."""
        functions = [x for x in map(inspect.unwrap, functions) if isinstance(x, FunctionType)]
        functions = [x for x in functions if is_own(x) and x not in self._visited]
        self._visited.update(functions)
        sources = [function_source(x.__code__) for x in functions]
        changed = {name for source in sources for name in source.changes}
        for function, source in zip(functions, sources, strict=True):
            self._code.add(source.content)
            outer = function.__globals__ | _closure(function)
            for dotted in sorted(source.reads):
                first, *attributes = dotted.split(".")
                if first in outer:
                    name, value = _followed(first, outer[first], attributes)
                    if not ("." in name and name in changed):
                        self._note(name, value, depth, changed=name in changed)

    def _note(self, name: str, value: Any, depth: int, changed: bool) -> None:
        if name.startswith("__") or {name, name.rpartition(".")[2]} & self._incidental:
            return
        if isinstance(value, type | FunctionType):
            self._arguments(value, depth)
            is_setting = value.__name__ != name.rpartition(".")[2]  # as in `activation = nn.ReLU`
        elif isinstance(value, (*_CONSTANTS, os.PathLike, partial)):
            is_setting = True
        else:
            is_setting = not changed and (isinstance(value, _CONTAINERS) or _is_record(value))
        if is_setting:
            self._variables.setdefault(name, set()).add(self._text(value, depth))

    def _text(self, x: Any, depth: int) -> str:
        if not depth or id(x) in self._inside:
            return "..."
        self._inside.add(id(x))
        try:
            return _shortened(self._whole_text(x, depth - 1))
        finally:
            self._inside.remove(id(x))

    def _whole_text(self, x: Any, depth: int) -> str:
        if isinstance(x, Enum):
            return f"{type(x).__name__}.{x.name}"
        if isinstance(x, np.generic | np.ndarray | Tensor):
            return _numbers_text(x)
        if isinstance(x, os.PathLike):
            return repr(os.fspath(x))
        if x is None or isinstance(x, int | float | str | bytes | range | torch.dtype | np.dtype):
            return repr(x)
        if isinstance(x, Mapping):
            items = (f"{key!r}: {text}" for key, text in self.texts(x, depth).items())
            return f"{{{', '.join(sorted(items))}}}"
        if isinstance(x, set | frozenset):
            return f"{{{', '.join(sorted(self._text(item, depth) for item in x))}}}"
        if isinstance(x, list | tuple):
            inside = ", ".join(self._text(item, depth) for item in x)
            return f"[{inside}]" if isinstance(x, list) else f"({inside})"
        return self.call_text(x, depth)


def _unwrapped(part: Any) -> Any:
    return _unwrapped(part.func) if isinstance(part, partial) else part


def _incidental(part: Any) -> Iterable[str]:
    names = getattr(part, "incidental", None)
    if names is None and (isinstance(part, partial) or inspect.ismethod(part)):
        return _incidental(part.func if isinstance(part, partial) else part.__self__)
    return [names] if isinstance(names, str) else names or ()


def _is_record(x: Any) -> bool:
    return isinstance(x, Namespace | SimpleNamespace) or is_dataclass(x)


def _settings_of(part: Any) -> dict[str, Any]:
    """A record's fields; or an instance's attributes that are arguments, or set from outside."""
    if is_dataclass(part):
        return {x.name: getattr(part, x.name, None) for x in fields(part) if x.init}
    if _is_record(part):
        return vars(part)
    found, kind = {}, type(part)
    with suppress(TypeError, ValueError):
        names = [*inspect.signature(kind.__init__).parameters][1:]
        found = {k: getattr(part, x, None) for k in names for x in (f"_{k}", k) if _has(part, x)}
    bases = [x for x in kind.__mro__ if not issubclass(KeepsArguments, x)]
    sources = [function_source(x.__code__) for x in _methods(kind)]
    # Which attributes other people's classes set, or code with no source, is not known.
    if all(is_own(x) or KeepsArguments in x.__bases__ for x in bases) and all(
        x.text for x in sources
    ):
        inside = {name.rpartition(".")[2] for name in _changes(kind)}
        outside = (k for k in getattr(part, "__dict__", ()) if k not in inside and k[0] != "_")
        found |= {name: getattr(part, name) for name in outside}
    return found


def _own_members(kind: type) -> dict[str, Any]:
    return {k: x for each in reversed(kind.__mro__) if is_own(each) for k, x in vars(each).items()}


def _methods(kind: type) -> list[FunctionType]:
    members = (x for each in kind.__mro__ if is_own(each) for x in vars(each).values())
    functions = (x.fget if isinstance(x, property) else getattr(x, "__func__", x) for x in members)
    return [x for x in functions if isinstance(x, FunctionType)]


def _changes(kind: type) -> set[str]:
    return {name for x in _methods(kind) for name in function_source(x.__code__).changes}


def _has(part: Any, name: str) -> bool:
    """Without running a property."""
    return name in getattr(part, "__dict__", ()) or name in getattr(part, "__slots__", ())


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            found[name] = cell.cell_contents
    return found


def _followed(name: str, value: Any, attributes: list[str]) -> tuple[str, Any]:
    """`args.size` and its value. It goes into the user's own objects and modules, and records."""
    for attribute in attributes:
        if not (_has(value, attribute) and (_is_record(value) or is_own(value))):
            break
        name, value = f"{name}.{attribute}", getattr(value, attribute)
    return name, value


def _numbers_text(x: np.generic | np.ndarray | Tensor) -> str:
    with suppress(RuntimeError, ValueError, TypeError):  # a sparse or a lazy tensor has no numbers
        numbers = x.detach().cpu().double().numpy() if isinstance(x, Tensor) else np.asarray(x)
        if numbers.size <= MOST_LETTERS or numbers.dtype == object:
            return repr(x.tolist())
        return _checksum(repr(numbers.shape).encode() + numbers.tobytes())
    return type(x).__name__


def _shortened(text: str, name: str = "") -> str:
    return text if len(text) <= MOST_LETTERS else name + _checksum(ascii(text).encode())


def _checksum(content: bytes) -> str:
    return f"#{sha256(content).hexdigest()[:8]}"
