"""What a key accepts. A kind, found from the key's type, reads a value and says what it expects."""

import math
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin

from mappo.config.documents import MAX_DEPTH
from mappo.config.scalars import FLAGS, NULLS, Bare, is_null, natural, number

_SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


class Mismatch(Exception):
    """The value is not of this kind."""


class Kind(Protocol):
    """`str(kind)` says what it expects."""

    def read(self, value: Any) -> Any:
        """The value as the key's own type. Raises `Mismatch`."""


@dataclass(frozen=True)
class Number:
    whole: bool
    bounds: dict[str, float]  # by comparison: ge, gt, le, lt

    def __str__(self) -> str:
        limits = " and ".join(f"{_SIGNS[test]} {bound}" for test, bound in self.bounds.items())
        limits = limits.replace(str(2**63), "2^63")
        return f"{'a whole number' if self.whole else 'a number'} {limits}".strip()

    def read(self, value: Any) -> int | float:
        exact = None
        if isinstance(value, str):
            exact = number(value)
        elif isinstance(value, Real) and not isinstance(value, bool):
            exact = Decimal(int(value) if isinstance(value, Integral) else float(value))
        if exact is None or not math.isfinite(exact) or (self.whole and exact != int(exact)):
            raise Mismatch
        result = int(exact) if self.whole else float(exact)
        if not all(getattr(operator, test)(result, bound) for test, bound in self.bounds.items()):
            raise Mismatch
        return result


class Flag:
    def __str__(self) -> str:
        return "true or false"

    def read(self, value: Any) -> bool:
        flags = FLAGS | {"1": True, "0": False}
        if (word := str(value).strip().lower()) not in flags:
            raise Mismatch
        return flags[word]


class Text:
    def __str__(self) -> str:
        return "text"

    def read(self, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | os.PathLike | Integral):
            raise Mismatch
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if not text or "\0" in text:
            raise Mismatch
        return text


@dataclass(frozen=True)
class Syntax:
    """Lower-case text of a fixed form. Put one in a key's `Annotated` type."""

    pattern: str
    description: str

    def __str__(self) -> str:
        return self.description

    def read(self, value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(self.pattern, value.strip().lower()):
            raise Mismatch
        return value.strip().lower()


@dataclass(frozen=True)
class Word:
    word: str

    def __str__(self) -> str:
        return self.word

    def read(self, value: Any) -> str:
        given = str(value).strip().lower()
        nothing = given in NULLS or FLAGS.get(given) is False
        if given != self.word and not (self.word == "none" and nothing):
            raise Mismatch
        return self.word


class Null:
    def __str__(self) -> str:
        return "null"

    def read(self, value: Any) -> None:
        if not is_null(value):
            raise Mismatch


@dataclass(frozen=True)
class ListOf:
    item: Kind
    least: int = 0

    def __str__(self) -> str:
        return f"a list{f' of {self.least} or more' if self.least else ''}, each {self.item}"

    def read(self, value: Any) -> list[Any]:
        if is_null(value):
            value = []
        elif isinstance(value, str) and isinstance(self.item, Number):
            value = re.findall(r"[^\s,]+", value.strip().strip("[]()"))
        elif isinstance(value, Bare):
            value = [part.strip() for part in value.split(",") if part.strip()]
        elif not isinstance(value, list | tuple):
            value = [value]
        if len(value) < self.least:
            raise Mismatch
        return [self.item.read(item) for item in value]


@dataclass(frozen=True)
class MapOf:
    item: Kind

    def __str__(self) -> str:
        return f"a mapping from names to {self.item}"

    def read(self, value: Any) -> dict[str, Any]:
        if is_null(value):
            return {}
        if not isinstance(value, Mapping):
            raise Mismatch
        return {Text().read(name): self.item.read(item) for name, item in value.items()}


class Anything:
    """Whatever a config file can hold, so that the saved config repeats the run."""

    def __str__(self) -> str:
        return "plain values (numbers, text, true, false, null, lists and mappings)"

    def read(self, value: Any, depth: int = 3) -> Any:
        if depth > MAX_DEPTH:
            raise Mismatch
        if isinstance(value, Bare):
            return natural(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        if isinstance(value, list | tuple):
            items = [self.read(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, Mapping):
            return {self._name(name): self.read(item, depth + 1) for name, item in value.items()}
        raise Mismatch

    def _name(self, name: Any) -> int | str:
        if type(read := self.read(name)) is int:
            return read
        if not isinstance(name, str):
            raise Mismatch
        return str.__str__(name)


@dataclass(frozen=True)
class Either:
    options: tuple[Kind, ...]

    def __str__(self) -> str:
        *most, last = map(str, self.options)
        return f"{', '.join(most)}{',' if ' ' in most[-1] else ''} or {last}"

    def read(self, value: Any) -> Any:
        empty = is_null(value)  # which is neither the text "null" nor an empty mapping here
        for option in self.options:
            if not empty or isinstance(option, Null | Word):
                try:
                    return option.read(value)
                except Mismatch:
                    continue
        raise Mismatch


def options(kind: Kind) -> tuple[Kind, ...]:
    return kind.options if isinstance(kind, Either) else (kind,)


def entry_kind(kind: Kind) -> Kind | None:
    """The kind of `KEY.NAME`, if `KEY` of this kind has entries."""
    if isinstance(kind, Anything):
        return kind
    return next((option.item for option in options(kind) if isinstance(option, MapOf)), None)


def kind_of(annotation: Any, rules: tuple[Any, ...] = ()) -> Kind:
    """The kind for a key's type. `rules` are its constraints, as pydantic lists them."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    limits = {
        name: getattr(rule, name)
        for rule in rules
        for name in (*_SIGNS, "min_length")
        if hasattr(rule, name)
    }
    if origin is Annotated:
        inner = [rule for extra in arguments[1:] for rule in getattr(extra, "metadata", [extra])]
        return kind_of(arguments[0], tuple(inner))
    if origin is Literal:
        words = tuple(Word(word) for word in arguments)
        return Either(words) if len(words) > 1 else words[0]
    if origin in (Union, UnionType):
        return Either(tuple(kind for part in arguments for kind in options(kind_of(part))))
    if origin is list:
        return ListOf(kind_of(arguments[0]), limits.get("min_length", 0))
    if origin is dict:
        return MapOf(kind_of(arguments[1]))
    if annotation in (int, float):
        return Number(annotation is int, {test: limits[test] for test in _SIGNS if test in limits})
    if annotation is str:
        return next((rule for rule in rules if isinstance(rule, Syntax)), Text())
    simple: dict[Any, Kind] = {bool: Flag(), NoneType: Null(), Any: Anything()}
    return simple[annotation]
