"""Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 stop a run at once, except while it is saving."""

import atexit
import ctypes
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from mappo.system import slurm_job

# A closed terminal and a scheduler's warnings. Each may come twice, and then means no more haste.
NOTICES = tuple(x for x in signal.Signals if x.name in ("SIGHUP", "SIGUSR1", "SIGUSR2"))
STOPPING = (signal.SIGINT, signal.SIGTERM, *NOTICES)
PATIENCE = 10.0  # seconds. SLURM and torchrun kill a process 30 s after they have asked it to stop

_system_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)


class Terminated(SystemExit):
    """To SIGTERM and the `NOTICES` what `KeyboardInterrupt` is to Ctrl-C."""

    def __init__(self, number: int | None = None) -> None:
        super().__init__(128 + (number or signal.SIGTERM))


class _Stop:
    def __init__(self) -> None:
        self._stopping = False

    def __call__(self, number: int, _: Any) -> None:
        if not (self._stopping and number in NOTICES):
            self._stopping = True
            raise Terminated(number)


class Postponement:
    """Lets its owner choose a moment to raise `Terminated`, if one comes within `PATIENCE`."""

    caught: int | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside `sigterm_raises`. A signal that is still held at the end is raised then."""
        overdue = threading.Event()

        def insist() -> None:
            overdue.set()
            stop_main_thread(self.caught)

        def hold(number: int, _: Any) -> None:
            if overdue.is_set():
                overdue.clear()
                raise Terminated(self.caught)
            if self.caught is None:
                self.caught = number
                timer.start()

        timer = threading.Timer(PATIENCE, insist)
        numbers = [n for n in STOPPING if isinstance(signal.getsignal(n), _Stop)]
        try:
            with _handling(numbers, hold):
                yield
        finally:
            timer.cancel()
        if numbers and self.caught:
            raise Terminated(self.caught)


@contextmanager
def sigterm_raises() -> Iterator[None]:
    """So do the `NOTICES`. A signal that the program handles or ignores is left to it."""
    numbers = [n for n in (signal.SIGTERM, *NOTICES) if _handler(n) == signal.SIG_DFL]
    try:
        with _handling(numbers, _Stop()):
            yield
    except Terminated:
        if slurm_job.number():  # not before the program's own `finally` blocks have run
            atexit.unregister(slurm_job.requeue_if_preempted)
            atexit.register(slurm_job.requeue_if_preempted)
        raise


def stop_main_thread(number: int | None = None) -> None:
    """Sent to the process, the signal could reach another thread and leave the main one blocked."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number or signal.SIGTERM)
    else:
        signal.raise_signal(number or signal.SIGTERM)


def notices_ignored() -> AbstractContextManager[None]:
    """For a program that is already stopping, and waits for others to save."""
    return _handling(NOTICES, lambda *_: None)


@contextmanager
def deferred() -> Iterator[None]:
    """Hold the signals back until the block is over."""
    caught: list[int] = []
    with _handling(STOPPING, lambda number, _: caught.append(number)):
        yield
    with ExitStack() as stack:  # each reaches its handler, also if the one before it raises
        for number in reversed(dict.fromkeys(caught)):
            stack.callback(signal.raise_signal, number)


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    # What `nohup` ignores must stay ignored, since only that is inherited by a child process.
    numbers = [n for n in numbers if _handler(n) not in (None, signal.SIG_IGN)]
    before = {n: signal.signal(n, handler) for n in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            if signal.getsignal(number) is handler:  # or else the block has set one of its own
                signal.signal(number, previous)


def _handler(number: int) -> Any:
    """None if C code has set it, as `faulthandler.register` does. Python cannot put that back."""
    handler = signal.getsignal(number)
    return None if handler == signal.SIG_DFL and _system_handler(number) else handler
