"""Names and numbers as a report shows them."""

import re
from collections.abc import Sequence

# Control characters, line breaks, switches of the writing direction, and what XML cannot hold.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    r"""On one line, with what would steer a terminal or a viewer spelt out, as in `\x1b`."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def marked(text: str, words: Sequence[str]) -> str:
    return f"{text} ({', '.join(words)})" if words else text
