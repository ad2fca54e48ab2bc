"""Keeping a second writer out of a folder. The system frees a lock if its process dies."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

LOCK = ".lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def try_lock(folder: Path) -> BaseFileLock | None:
    """The folder's lock, to `release`, or None if someone else holds it.

    On a file system that has no locks, as some network ones do not, nobody holds it.
    """
    # A marker file in a lock's place would outlive a killed job, and keep it out on its next node.
    lock = FileLock(folder / LOCK, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return lock
