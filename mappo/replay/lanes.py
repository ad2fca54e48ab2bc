"""Threads that each take whole tasks, in place of all threads on every small kernel."""

from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from threading import Condition, Thread

import torch

Task = Callable[[int], None]  # given the number of its lane
Job = Iterator[Sequence[Task]]
"""Yields tasks that may run at the same time, and goes on once all of them are done."""


def run_jobs(jobs: Sequence[Job], lanes: int) -> None:
    """Run jobs that share nothing. Torch's threads are divided among the lanes."""
    if lanes == 1:
        for task in (task for job in jobs for tasks in job for task in tasks):
            task(0)
        return
    threads, board = torch.get_num_threads(), _Board(jobs, lanes)
    each = max(1, threads // lanes)
    try:
        for lane in range(1, lanes):
            # Not kept: freeing a Thread runs a callback, in which this thread could lose a Ctrl-C.
            Thread(target=board.help, args=(lane, each)).start()
        board.work(0, each)
    finally:  # also after a signal: no lane may still be writing weights when they are saved
        board.close()
        board.wait_for_help()
        torch.set_num_threads(threads)
    if board.errors:
        raise board.errors[0]


class _Board:
    """First come, first served, which keeps the jobs abreast and so leaves no lane idle."""

    def __init__(self, jobs: Sequence[Job], lanes: int) -> None:
        self.errors: list[BaseException] = []
        self._lanes, self._helping, self._closed, self._lock = lanes, 0, False, Condition()
        self._ready = SimpleQueue[tuple[Job, Task] | None]()
        self._open = dict.fromkeys(jobs, 0)  # how many tasks each job still waits for
        for job in jobs:
            self._advance(job)

    def work(self, lane: int, threads: int) -> None:
        try:
            torch.set_num_threads(threads)  # which OpenMP and MKL keep for each thread
            while (taken := self._ready.get()) and not self._closed:
                job, task = taken
                task(lane)
                with self._lock:
                    self._open[job] -= 1
                    last = not self._open[job]
                if last:
                    self._advance(job)
        except BaseException as error:
            self.errors.append(error)
            self.close()

    def help(self, lane: int, threads: int) -> None:
        with self._lock:
            if self._closed:
                return
            self._helping += 1
        self.work(lane, threads)
        with self._lock:
            self._helping -= 1
            self._lock.notify()

    def wait_for_help(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._helping)

    def close(self) -> None:
        self._closed = True
        for _ in range(self._lanes):
            self._ready.put(None)

    def _advance(self, job: Job) -> None:
        tasks = next(job, ())
        with self._lock:
            self._open[job] = len(tasks)
            if not tasks:
                del self._open[job]
            if not self._open:
                self.close()
        for task in tasks:
            self._ready.put((job, task))
