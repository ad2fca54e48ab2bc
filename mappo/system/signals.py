"""Ctrl-C and SIGTERM stop a run at once, except while it is saving."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(SystemExit):
    """To SIGTERM what `KeyboardInterrupt` is to Ctrl-C."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextmanager
def sigterm_raises() -> Iterator[None]:
    """Unless the program has a handler of its own."""

    def stop(*_: Any) -> None:
        raise Terminated

    unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with _handling([signal.SIGTERM] if unhandled else [], stop):
        yield


@contextmanager
def deferred() -> Iterator[None]:
    """Hold both signals back until the block is over."""
    caught: list[int] = []
    with _handling([signal.SIGINT, signal.SIGTERM], lambda number, _: caught.append(number)):
        yield
    if caught:
        signal.raise_signal(caught[0])


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) is not None}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
