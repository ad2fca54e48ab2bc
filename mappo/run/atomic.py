"""Writing that a crash cannot tear."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mappo.errors import RunError

PARTIAL = ".partial"


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Explain a failure to write."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. Free "
            "some space or fix the folder, then resume."
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    """The file is either as it was or wholly new, also after a power cut."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # what a killed save left, or a link
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
