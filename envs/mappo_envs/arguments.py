"""Checks of a task's keyword arguments. Each returns the value that it was given."""

from collections.abc import Sequence
from math import inf
from numbers import Integral, Real
from typing import Any

import torch

from mappo.errors import UsageError
from mappo.system.devices import device_memory

LARGEST = 10**9  # of a count that takes no memory, such as the steps of an episode
WORKING_BYTES = 16  # for each number of a task: itself, its copies, and the temporaries of a step


def count(name: str, value: Any, least: int = 1, most: int = LARGEST) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < least:
        raise refusal(name, value, f"a whole number, {least} or more")
    if value > most:
        raise refusal(name, value, f"at most {most:,}, which is this task's limit")
    return int(value)


def count_or_none(name: str, value: Any, most: int = LARGEST) -> int | None:
    return None if value is None else count(name, value, most=most)


def counts(name: str, value: Any, length: int, least: int = 1, most: int = LARGEST) -> list[int]:
    """One number stands for a list of that number."""
    values = value if isinstance(value, list | tuple) else [value] * length
    if len(values) != length:
        raise refusal(name, value, f"one whole number, or a list of {length}")
    return [count(name, x, least, most) for x in values]


def amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < inf:
        raise refusal(name, value, "a number, 0 or more")
    return float(value)


def fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise refusal(name, value, "a number from 0 to 1")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise refusal(name, value, "true or false")
    return bool(value)


def choice(name: str, value: Any, known: Sequence[str]) -> str:
    """A word in either case, or the member of an enum that has it as its name."""
    word = str(getattr(value, "name", value)).lower()
    if word not in known:
        raise refusal(name, value, f"one of {', '.join(known)}")
    return word


def environments(num_envs: Any, numbers: int, device: torch.device | str, sizes: str) -> int:
    """`num_envs`, if the device has room for so many `numbers` in each, which `sizes` set."""
    envs, free = count("num_envs", num_envs), device_memory(torch.device(device)).free
    if (needed := envs * numbers * WORKING_BYTES) > free:
        raise UsageError(
            f"{envs:,} environments of this task need about {needed / 2**30:,.1f} GiB, and the "
            f"limit is the {free / 2**30:,.1f} GiB that are free on {device}. Lower {sizes}, or "
            "rollout.envs."
        )
    return envs


def refusal(name: str, value: Any, expected: str) -> UsageError:
    return UsageError(f"The task's argument {name} is {value!r}. Give {expected}.")
