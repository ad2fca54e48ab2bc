"""Writing into the folder or the file that `--out` names."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mappo.errors import RunError, UsageError
from mappo.run.atomic import write_atomically

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_output(file: Path, data: bytes) -> None:
    """The file is whole or as it was. A link in its place is replaced, and not followed."""
    with writing_to(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RunError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        problem = f"Cannot write to {path}: {cause.strerror}."
        if cause.errno in _FULL:
            raise RunError(f"{problem} Free some space, and run the same command again.") from None
        raise UsageError(f"{problem} Choose another --out.") from None
