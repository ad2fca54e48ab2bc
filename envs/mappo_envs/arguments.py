"""Checks of a task's keyword arguments. Each returns the value that it was given."""

from numbers import Integral, Real
from typing import Any

from mappo.errors import UsageError


def count(name: str, value: Any, least: int = 1) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < least:
        raise _refusal(name, value, f"a whole number, {least} or more")
    return int(value)


def count_or_none(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise _refusal(name, value, "a number from 0 to 1")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise _refusal(name, value, "true or false")
    return bool(value)


def _refusal(name: str, value: Any, expected: str) -> UsageError:
    return UsageError(f"The task's argument {name} is {value!r}. Give {expected}.")
