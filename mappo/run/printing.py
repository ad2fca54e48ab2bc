"""Printing in which users' text stays text: it cannot steer the terminal or break its encoding."""

import re
import sys
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReaderGone(BrokenPipeError):
    """Our own output has been closed, as by `| head`. An environment's broken pipe is not this."""


def printable(text: str, file: TextIO) -> str:
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    try:
        print(printable(text, file), file=file, flush=True)
    except BrokenPipeError as error:
        raise ReaderGone(*error.args) from None
