"""Tapes played side by side, each on threads of its own.

Two threads gain little within a product this narrow, and nothing in the loss or the optimiser. So
each thread takes a whole job: a backward pass on a share of the minibatch, or an optimiser step.
Results are returned in the jobs' order, so timing cannot change them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from itertools import islice, permutations
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch

from mappo.algorithm.execution import Jobs, Replay
from mappo.replay.tapes import Tape, Taped, Tapes
from mappo.system import signals
from mappo.system.torch_state import torch_threads

MOST_THREADS = 4
FEWEST_ROWS = 128  # agents side by side in a share; fewer do not pay for their own kernel calls
AT_ONCE = 16  # jobs whose results, each a whole gradient, are held at a time


class CpuReplay(Replay):
    def __init__(self, tapes: Tapes, threads: int, networks: int, rows: int) -> None:
        """For this many networks, and minibatches of `rows` agents side by side."""
        self._tapes, self._jobs, self._ignored = tapes, Jobs(), set[tuple[int, str]]()
        shares = max(1, rows // FEWEST_ROWS)
        most = min(MOST_THREADS, shares * networks)
        if (width := max(n for n in range(1, most + 1) if threads % n == 0)) > 1:
            shares = 1 if networks >= 4 * width else min(shares, width)
            self._jobs = ParallelJobs(width, threads // width, shares)

    def __call__(self, method: Any, *parts: object) -> Any:
        return self._tapes.taped(method, parts, self._ignored)

    def ignoring(self, owner: object, *names: str) -> Replay:
        ignoring = copy(self)
        ignoring._ignored = {(id(owner), name) for name in names}
        return ignoring

    def jobs(self, functions: Iterable[Callable[..., Any]]) -> AbstractContextManager[Jobs]:
        """Python always runs in the caller's thread, where hooks and breakpoints expect it."""
        if isinstance(self._jobs, ParallelJobs) and all(isinstance(x, Taped) for x in functions):
            return self._jobs.dividing_threads()
        return nullcontext(Jobs())


class ParallelJobs(Jobs):
    """Runs `width` jobs at a time. Each is a `partial` of a function, which gets `each` threads."""

    def __init__(self, width: int, each: int, shares: int) -> None:
        self._width, self._each, self.shares = width, each, shares

    @contextmanager
    def dividing_threads(self) -> Iterator[Jobs]:
        """A job that runs alone gets no more threads, since its rounding depends on them."""
        self._orders = orders = SimpleQueue[Callable[[int], None] | None]()
        helpers = [Thread(target=self._help, args=(i, orders)) for i in range(1, self._width)]
        with torch_threads(self._each):
            try:
                with signals.deferred():
                    for helper in helpers:
                        helper.start()
                yield self
            finally:
                with signals.deferred():  # no thread may be writing weights when a run is saved
                    for _ in helpers:
                        orders.put(None)
                    while helpers:
                        helpers.pop().join()

    def run(self, jobs: Iterable[Any]) -> Iterator[Any]:
        jobs = iter(jobs)
        while some := list(islice(jobs, AT_ONCE)):
            ready = [
                job.func.for_threads(job.args, self._width) if isinstance(job.func, Taped) else None
                for job in some
            ]
            tapes = [x for x in ready if x is not None]
            together = len(tapes) == len(some) and _independent([tape for tape, _ in tapes])
            results = self._play(tapes) if together else {}
            yield from (results[i] if i in results else job() for i, job in enumerate(some))

    def _play(self, tapes: list[tuple[Tape, list[torch.Tensor]]]) -> dict[int, Any]:
        """The results by job. One that fails has none, so `run` tries it alone and reports it."""
        waiting, results, finished = enumerate(tapes), {}, SimpleQueue[None]()

        def work(thread: int) -> None:
            with suppress(Exception):
                for index, (tape, arguments) in waiting:
                    results[index] = tape.playbacks[thread](arguments)
            finished.put(None)

        for _ in range(1, self._width):
            self._orders.put(work)
        work(0)
        for _ in range(self._width):
            finished.get()
        return results

    def _help(self, thread: int, orders: SimpleQueue[Callable[[int], None] | None]) -> None:
        torch.get_num_threads()  # torch's first use in a thread would undo the next line
        torch.set_num_threads(self._each)
        while work := orders.get():
            work(thread)


def _independent(tapes: list[Tape]) -> bool:
    """Whether none writes what another can reach, as happens with shared weights or dropout."""
    return all(one.writes.isdisjoint(other.touches) for one, other in permutations(tapes, 2))
