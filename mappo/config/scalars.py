"""What a piece of unquoted text means: `3e-4`, `1_000_000`, `yes`, `null`."""

import re
from decimal import Decimal
from typing import Any

FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = {"", "~", "null", "none"}

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?\d{{1,4}})?")


class Bare(str):
    """Text as it was typed, without quotes. The key that it is given to decides what it means."""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Bare) and value.lower() in NULLS)


def number(text: str) -> Decimal | None:
    """The exact value of a decimal number, or None if the text is not one."""
    text = text.strip()
    return Decimal(text) if len(text) < 400 and _NUMBER.fullmatch(text) else None


def natural(text: str) -> Any:
    """The meaning of bare text where no key says what to expect, as in `env.kwargs`.

    `2e6` is an int, which serves wherever a float would. `007` and `none` stay text.
    """
    lower = text.lower()
    if lower in NULLS and text != "none":
        return None
    if lower in FLAGS:
        return FLAGS[lower]
    if re.fullmatch(r"[-+]?\.?(inf|nan)", lower):
        return float(lower.replace(".", ""))
    value = number(text)
    if value is None or re.match(r"[-+]?0[\d_]", text):
        return str(text)
    whole = "." not in text and value == value.to_integral_value()
    return int(value) if whole and ("e" not in lower or abs(value) < 2**63) else float(value)
