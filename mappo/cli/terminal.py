"""Reading arguments and printing. Users' text stays text: it cannot steer the terminal."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TextIO

from mappo.errors import UsageError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str, epilog: str = "") -> None:
        super().__init__(
            f"mappo {command}",
            f"mappo {command} {usage}",
            description,
            epilog.replace("%", "%%") if "%(prog)" in epilog else epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def say(text: str = "", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def complain(text: str) -> None:
    say(text, sys.stderr)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain(f"warning: {message}")


def table(rows: Iterable[Sequence[object]], indent: int = 2) -> str:
    """Columns padded with spaces, which survives a pipe."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(" " * indent + line for line in lines)
