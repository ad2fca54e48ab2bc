"""Keeps a batch of Python environments running, here or in workers, through their crashes."""

import random
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mappo.adapters.access import not_one_each
from mappo.adapters.reach import Request
from mappo.adapters.vector.arrays import MemoryMap
from mappo.adapters.vector.pool import WorkerOptions, WorkerPool
from mappo.adapters.vector.restarts import Crash, CrashedEpisodes, Restarts
from mappo.adapters.vector.shard import Answer, Recipe, Shard
from mappo.adapters.vector.watchdog import watch
from mappo.errors import MappoWarning

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0  # seconds, between attempts to rebuild


class Supervisor:
    """`reset` and `step` fill `memory`, as its `layout` says. It is also their `Access`."""

    def __init__(self, recipe: Recipe, workers: WorkerOptions, restarts: Restarts) -> None:
        self.layout, self._indices, self._restarts = recipe.layout, recipe.indices, restarts
        self._history: Sequence[Request] = ()  # what a new environment must be told
        self._new = True
        self.warned: set[str] = set()
        self._all, plan = range(recipe.layout.envs), MemoryMap(recipe.layout)
        self._shards: WorkerPool | Shard
        if workers.count:
            self._shards, self._closed = WorkerPool(recipe, workers), None
            self.memory = np.frombuffer(self._shards.memory, np.uint8)
        else:
            self.memory = np.zeros(plan.size, np.uint8)
            self._shards = Shard(recipe, self._all, self.memory)
            self._closed = watch(self._shards, workers.timeout)
        self._crashed = CrashedEpisodes(plan.carve(self.memory))
        self._seeds = random.Random(0)  # for rebuilt environments, and after a cut

    def build(self) -> None:
        """A failure here ends the run: it is far more often a mistake than an accident."""
        self._shards.build(self._all, survive=False)

    def reset(self, seed: int) -> None:
        history, self._new = self._history if self._new else (), False
        self._seeds.seed(f"restarts {seed}")
        self._take(self._shards.reset(seed, self._all, history, self._ready_for_a_crash()))
        self._crashed.pending.clear()

    def restart(self, envs: list[int]) -> None:
        """Start new episodes in some environments, between two steps."""
        self._take(
            self._shards.reset(self._seeds.getrandbits(31), envs, (), self._ready_for_a_crash())
        )
        self._crashed.pending = [index for index in self._crashed.pending if index not in envs]

    def step(self) -> bool:
        """Returns whether a crash has cut any episode."""
        self._take(self._shards.step(tuple(self._crashed.pending), self._ready_for_a_crash()))
        if abandons := bool(self._crashed.pending):
            self._crashed.write_step()
        return abandons

    def carry_out(self, request: Request) -> tuple[Any, ...]:
        """Each environment's result. A worker that dies over it is replaced, and asked again."""
        results: dict[int, Any] = {}
        while missing := [index for index in self._all if index not in results]:
            answer = self._shards.reach(request, missing, self._ready_for_a_crash())
            lost = self._take(answer)
            results = {k: x for k, x in (results | answer.results).items() if k not in lost}
        return tuple(results[index] for index in self._all)

    def values_for(self, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        if len(values) != (envs := len(self._all)):
            raise not_one_each(name, len(values), envs, f"there are {envs}")
        return tuple(values)

    def follow(self, history: Sequence[Request], seed: int) -> None:
        """They are repeated at the first reset, and on each environment that is rebuilt."""
        self._history = history

    def render(self) -> np.ndarray:
        return self._shards.render()

    def close(self) -> None:
        try:
            self._shards.close()
        finally:
            self._indices.release()
            if self._closed:
                self._closed.set()

    def warn(self, messages: dict[str, str]) -> None:
        """Once for each topic."""
        for topic, message in messages.items():
            if topic not in self.warned:
                self.warned.add(topic)
                warnings.warn(message, MappoWarning, stacklevel=4)

    def _ready_for_a_crash(self) -> bool:
        if self._restarts.left:
            self._crashed.remember_view()
        return bool(self._restarts.left)

    def _take(self, answer: Answer) -> set[int]:
        """Give its warnings, and rebuild what has crashed. Returns the rebuilt environments."""
        self.warn(answer.warnings)
        try:
            return self._rebuild(answer.crashes)
        except BaseException:
            self.close()
            raise

    def _rebuild(self, crashes: list[Crash]) -> set[int]:
        rebuilt, lost, pause = set[int](), set[int](), 0.0
        while crashes:  # the new environments may crash too
            for crash in crashes:
                self._restarts.spend(crash)
                self._crashed.cut(crash.envs)
                lost.update(crash.envs)
            time.sleep(pause)  # a port or a licence may take a while to be free again
            pause = min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE)
            survive = bool(self._restarts.left)
            answer = self._shards.build(lost, survive)
            if not answer.crashes:
                answer = self._shards.reset(
                    self._seeds.getrandbits(31), lost, self._history, survive
                )
                rebuilt, lost = rebuilt | lost, set()
            self.warn(answer.warnings)
            crashes = answer.crashes
        return rebuilt
