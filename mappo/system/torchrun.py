"""The `torchrun` process that has started this one."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from mappo.system.signals import stop_main_thread

RUN_ID = "TORCHELASTIC_RUN_ID"
LOOK_SECONDS, SAVING_SECONDS = 0.2, 30.0


def _find_launcher() -> psutil.Process | None:
    """The nearest ancestor that is not itself under torchrun, as a script around us would be."""
    if RUN_ID in os.environ:
        for process in psutil.Process().parents():
            with suppress(psutil.Error):
                if RUN_ID not in process.environ():
                    return process
    return None


_LAUNCHER = _find_launcher()  # as early as can be, since an orphan gets another parent
_stopping = threading.Lock()  # taken for good, by the first watch that finds it gone


def own_worker() -> dict[str, str]:
    """Under a name that only our launcher has, one for the worker that it has started this time."""
    if _LAUNCHER is None:
        return {}
    started = _LAUNCHER.create_time() - psutil.boot_time()  # which stays when the clock is set
    name = f"{socket.gethostname()} {_LAUNCHER.pid} {started:.2f} {os.environ[RUN_ID]}"
    # Each worker has a session of its own, which all commands of a script share.
    session = os.getsid(0) if hasattr(os, "getsid") else ""
    return {name: f"{session} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"}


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
