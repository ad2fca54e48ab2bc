"""Noticing a rank whose machine has gone silent, which closes no connection.

A timeout on the ranks' messages could not tell it from one that evaluates for an hour. So each rank
counts up in the group's store, from a thread, and listens for the count of the next rank.

That thread stands still while a simulator holds the GIL. So each rank also keeps a port open, its
door, at which the kernel answers for as long as the machine and the process exist.
"""

import atexit
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

Address = tuple[str, int]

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
def listening(
    rank: int, size: int, gather: Callable[[Address | None], list[Address | None]], seconds: float
) -> Iterator[None]:
    """End this process if it is `waiting`, and the next rank has been silent for `seconds`.

    Nothing else can interrupt a wait in gloo or NCCL. All ranks must enter this together.
    """
    with ExitStack() as stack:
        has_store = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        door = _open_door(stack) if has_store and size > 1 else None
        # This also sees to it that none is taken for silent before it has come this far.
        doors = gather(door.getsockname()[:2] if door else None)
        if has_store and size > 1:
            other = (rank + 1) % size
            heart = _Heart(rank, other, seconds, door=door, other_door=doors[other])
            atexit.register(heart.stop)  # a thread that is inside torch at exit aborts the process
            stack.callback(atexit.unregister, heart.stop)
            stack.callback(heart.stop)
        yield


def _open_door(stack: ExitStack) -> socket.socket | None:
    """On the address from which this machine reaches the store. Nothing is ever read from it."""
    with suppress(OSError):
        host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        family, kind, _, _, store = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(store)  # which sends nothing
            own = route.getsockname()[0]
        door = socket.create_server((own, 0), family=family, backlog=socket.SOMAXCONN)
        door.setblocking(False)
        return stack.enter_context(door)
    return None


class _Heart:
    def __init__(
        self,
        rank: int,
        other: int,
        seconds: float,
        *,
        door: socket.socket | None,
        other_door: Address | None,
    ) -> None:
        self._rank, self._other, self._seconds = rank, other, seconds
        self._door, self._other_door = door, other_door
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
                elif (self._missed or 0) >= BEATS // 2 and self._knock():
                    self._missed = 0
                self._forget_knocks()
                self._over.wait(self._seconds / BEATS)

    def _knock(self) -> bool:
        if self._other_door:
            with suppress(OSError):
                socket.create_connection(self._other_door, self._seconds / BEATS).close()
                return True
        return False

    def _forget_knocks(self) -> None:
        """The kernel answers only so many that have not been accepted."""
        with suppress(OSError):
            while self._door:
                self._door.accept()[0].close()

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
