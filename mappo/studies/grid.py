"""The words after `--grid`, as every combination of their values."""

from collections.abc import Iterable
from dataclasses import dataclass

from mappo.config import parse_overrides
from mappo.errors import UsageError


@dataclass(frozen=True)
class Axis:
    key: str  # in our spelling
    words: list[str]  # `key=value`, for each value


def read_axes(words: Iterable[str]) -> list[Axis]:
    axes = [_axis(word) for word in _rejoined(words)]
    keys = [axis.key for axis in axes]
    for key in keys:
        if keys.count(key) > 1:
            raise UsageError(f"--grid has {key} twice. List all its values once, as {key}=a,b.")
        if key == "seed":
            raise UsageError("--grid cannot vary seed. Use --seeds N, and seed=S for the first.")
    return axes


def split_values(text: str) -> list[str]:
    """Cut at the commas that are outside brackets and quotes."""
    values, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (depth or not values[-1].strip()):
            quote = character
        elif character == "," and depth <= 0:
            values.append("")
            continue
        else:
            depth += (character in "[{(") - (character in "]})")
        values[-1] += character
    return [value.strip() for value in values]


def _rejoined(words: Iterable[str]) -> list[str]:
    """The shell splits `a, b` and `[64, 64]` at their spaces."""
    joined: list[str] = []
    for word in words:
        if joined and "=" not in word and joined[-1].endswith((",", ":")):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _axis(word: str) -> Axis:
    key, equals, text = word.partition("=")
    if not equals:
        raise UsageError(
            f"--grid takes key=a,b, but got {word[:80]!r}. A preset or a file comes first."
        )
    texts = split_values(text)
    if "" in texts:
        raise UsageError(f"--grid {word[:80]} has an empty value. Drop the comma, or write null.")
    words = [f"{key}={value}" for value in texts]
    return Axis(next(iter(parse_overrides(words[:1])), key), words)
