"""Noticing a rank whose machine has gone silent, which closes no connection.

A timeout on the ranks' messages could not tell it from one that evaluates for an hour. So each rank
counts up in the group's store, from a thread, and listens for the count of the next rank.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

BEATS = 20  # in the time after which a rank counts as silent

_waits: list[None] = []  # an entry for each block that is `waiting`


@contextmanager
def waiting() -> Iterator[None]:
    """Around what needs the other ranks. At any other time they may have finished and left."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


@contextmanager
def listening(rank: int, size: int, seconds: float) -> Iterator[None]:
    """End this process if it is `waiting`, and the next rank has been silent for `seconds`.

    Nothing else can interrupt a wait in gloo or NCCL.
    """
    if size == 1 or not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        yield
        return
    heart = _Heart(rank, (rank + 1) % size, seconds)
    atexit.register(heart.stop)  # a thread that is inside torch at exit aborts the process
    try:
        yield
    finally:
        heart.stop()
        atexit.unregister(heart.stop)


class _Heart:
    def __init__(self, rank: int, other: int, seconds: float) -> None:
        self._rank, self._other, self._seconds = rank, other, seconds
        self._over = threading.Event()
        self._missed: int | None = None  # beats since the other's last, once the store has answered
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._listen, daemon=True).start()  # the store may be what hangs

    def stop(self) -> None:
        self._over.set()
        self._beating.join(1.0)

    def _beat(self) -> None:
        host, port, heard = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None
        with suppress(RuntimeError):  # the store is gone, so nothing more is heard
            store = dist.TCPStore(host, port, timeout=timedelta(seconds=self._seconds))
            while not self._over.is_set():
                store.add(f"mappo/beats/{self._rank}", 1)
                if (count := store.add(f"mappo/beats/{self._other}", 0)) != heard:
                    heard, self._missed = count, 0
                self._over.wait(self._seconds / BEATS)

    def _listen(self) -> None:
        """It counts beats and not time, since a scheduler may suspend the whole job."""
        while not self._over.wait(self._seconds / BEATS):
            if self._missed is None:
                continue
            self._missed += 1
            if self._missed >= BEATS and _waits:
                with suppress(OSError):
                    os.write(2, self._complaint().encode())
                os._exit(1)

    def _complaint(self) -> str:
        return (
            f"error: Rank {self._rank} has heard nothing from rank {self._other} for "
            f"{self._seconds:g} s, so a machine or the network is down. The run can go on from its "
            "last checkpoint. If that rank was only stalled, raise silence_seconds.\n"
        )
