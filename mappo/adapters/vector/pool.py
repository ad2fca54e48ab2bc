"""Worker processes that each step a shard into shared memory, and their supervision."""

import mmap
import os
import pickle
import warnings
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from mappo.adapters.reach import Request
from mappo.adapters.vector.arrays import MemoryMap
from mappo.adapters.vector.module_settings import ModuleSettings
from mappo.adapters.vector.process import (
    START_SECONDS,
    Worker,
    WorkerFailure,
    answers,
    nameless_file,
    pickled,
)
from mappo.adapters.vector.restarts import Crash
from mappo.adapters.vector.shard import Answer, Recipe
from mappo.errors import MappoError, MappoWarning, RunError
from mappo.system.cpus import keep_apart
from mappo.system.imports import loaded_files

GRACE_SECONDS = 5.0  # for an environment that is still at work when the pool is closed


@dataclass(frozen=True)
class WorkerOptions:
    count: int
    timeout: float  # in seconds, for one environment's answer
    pin: bool
    modules: ModuleSettings


class WorkerPool:
    """Has the methods of one `Shard` that holds every environment.

    With `survive`, a worker that dies or hangs is reported, and `build` starts another.
    """

    def __init__(self, recipe: Recipe, options: WorkerOptions) -> None:
        self._recipe, self._options, self._timeout = pickled(recipe), options, options.timeout
        workers = options.count
        plan, envs = MemoryMap(recipe.layout), recipe.layout.envs
        self._shares = [
            range(envs * i // workers, envs * (i + 1) // workers) for i in range(workers)
        ]
        self._workers: dict[range, Worker] = {}
        self._file = nameless_file()
        self._file.truncate(plan.size)
        self.memory = mmap.mmap(self._file.fileno(), plan.size)
        self._at_work = plan.carve(self.memory)["notes", "at_work"]
        self._finalizer = weakref.finalize(
            self, _stop, self._workers, self._file, self._timeout, os.getpid()
        )

    def build(self, envs: Collection[int], survive: bool) -> Answer:
        patience = max(self._timeout, START_SECONDS)
        self._start_missing_workers()
        if (started := self._gather(patience, survive)).crashes:
            return started
        self._send("build", envs, survive, envs=envs)
        return self._gather(patience, survive)

    def reset(
        self, seed: int, envs: Collection[int], history: Sequence[Request], survive: bool
    ) -> Answer:
        self._send("reset", seed, envs, (loaded_files(), pickled(history)), survive, envs=envs)
        return self._gather(self._timeout, survive)

    def step(self, skipped: Collection[int], survive: bool) -> Answer:
        self._send("step", skipped, survive)
        return self._gather(self._timeout, survive)

    def reach(self, request: Request, envs: Collection[int], survive: bool) -> Answer:
        """An exception from the request leaves the workers running, as the caller may catch it."""
        sent = loaded_files(), pickled(request, f"An argument of {request}")
        self._send("reach", sent, envs, envs=envs)
        whole, raised = Answer(), []
        for worker, answer in answers(self._workers.values(), self._timeout):
            if isinstance(answer, MappoError) and worker.alive:
                raised.append(answer)
            else:
                answer = pickle.loads(answer) if isinstance(answer, bytes) else answer
                self._add(whole, worker, answer, survive)
        if raised and not whole.crashes:  # or else the request is made again, on new workers
            raise raised[0]
        return whole

    def render(self) -> np.ndarray:
        self._send("render", envs=[0])
        return self._gather(self._timeout, survive=False).results[0]

    def close(self) -> None:
        self._finalizer()

    def _start_missing_workers(self) -> None:
        self._require_open()
        missing = [x for x in self._shares if not (x in self._workers and self._workers[x].alive)]
        for share in missing:
            self._at_work[share.start] = share.start
            self._workers[share] = worker = Worker(share, self._file, self._at_work)
            recipe, process = (loaded_files(), self._recipe), 1 + self._shares.index(share)
            worker.send("open", self._options.modules, recipe, share, process)
        if missing and self._options.pin:
            keep_apart([worker.process.pid for worker in self._workers.values()])

    def _send(self, *message: Any, envs: Collection[int] | None = None) -> None:
        """To the workers that hold any of `envs`."""
        self._require_open()
        self._gather(self._timeout, survive=False)  # the answers to a call that was interrupted
        for share, worker in self._workers.items():
            if envs is None or any(index in envs for index in share):
                worker.send(*message)

    def _gather(self, timeout: float, survive: bool) -> Answer:
        whole = Answer()
        for worker, answer in answers(self._workers.values(), timeout):
            self._add(whole, worker, answer, survive)
        return whole

    def _add(self, whole: Answer, worker: Worker, answer: Any, survive: bool) -> None:
        if isinstance(answer, WorkerFailure) and survive:
            _close([worker], self._timeout)
            whole.crashes.append(Crash(worker.share, str(answer)))
        elif isinstance(answer, MappoError):
            self.close()
            raise answer
        else:
            whole.warnings |= answer.warnings
            whole.crashes += answer.crashes
            whole.results |= answer.results

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise RunError("The environments' workers have been stopped. Open them again.")


def _stop(workers: dict[range, Worker], memory: IO[bytes], timeout: float, owner: int) -> None:
    if os.getpid() == owner:  # and not in a fork of the trainer
        with memory:
            failures = _close(list(workers.values()), timeout)
        for failure in failures[:1]:
            warnings.warn(f"An environment was not closed. {failure}", MappoWarning, stacklevel=1)


def _close(workers: list[Worker], timeout: float) -> list[MappoError]:
    """Give each environment's `close()` its time, then end the processes. Returns what failed."""
    try:
        list(answers(workers, min(timeout, GRACE_SECONDS)))
        for worker in workers:
            if worker.alive:
                worker.send("close")
        return [x for _, x in answers(workers, timeout) if isinstance(x, MappoError)]
    finally:
        for worker in workers:
            worker.kill()
