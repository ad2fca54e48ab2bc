"""The `torchrun` process that has started this one."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise

import psutil

from mappo.system.signals import stop_main_thread

RUN_ID = "TORCHELASTIC_RUN_ID"
LOOK_SECONDS, SAVING_SECONDS = 0.2, 30.0


def _find_launcher() -> tuple[psutil.Process | None, int]:
    """The nearest ancestor that is not itself under torchrun, and the session of its worker.

    That worker is this process, or a script around it. torchrun gives each a new session.
    """
    if RUN_ID in os.environ:
        own = psutil.Process()
        for worker, parent in pairwise([own, *own.parents()]):
            with suppress(psutil.Error, ProcessLookupError):
                if RUN_ID not in parent.environ():
                    return parent, os.getsid(worker.pid) if hasattr(os, "getsid") else worker.pid
    return None, 0


_LAUNCHER, _SESSION = _find_launcher()  # as early as can be, since an orphan gets another parent
_stopping = threading.Lock()  # taken for good, by the first watch that finds it gone


def own_worker() -> dict[str, str]:
    """Under a name for our place among our launcher's workers, one for the worker that has it."""
    if _LAUNCHER is None:
        return {}
    started = _LAUNCHER.create_time() - psutil.boot_time()  # which stays when the clock is set
    name = f"{socket.gethostname()} {_LAUNCHER.pid} {started:.2f} {os.environ[RUN_ID]}"
    place = f"{name} {os.environ.get('LOCAL_RANK')}"
    return {place: f"{_SESSION} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"}


def has_set(variable: str) -> bool:
    """Whether torchrun was started without this variable."""
    with suppress(psutil.Error):
        return _LAUNCHER is not None and variable not in _LAUNCHER.environ()
    return False


@contextmanager
def ending_with_launcher() -> Iterator[None]:
    """If torchrun dies during this block, the process is stopped as torchrun would have done it."""
    over = threading.Event()
    if _LAUNCHER:
        threading.Thread(target=_watch, args=(_LAUNCHER, over), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _watch(launcher: psutil.Process, over: threading.Event) -> None:
    while _is_alive(launcher):
        if over.wait(LOOK_SECONDS):
            return
    if _stopping.acquire(blocking=False):
        stop_main_thread()
        threading.Event().wait(SAVING_SECONDS)
        os._exit(1)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
