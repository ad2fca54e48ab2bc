"""An environment that has been looked at once, and can then be opened at any size."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from mappo.adapters import pool
from mappo.adapters.arrays import GroupLayout, Layout
from mappo.adapters.cpus import cpu_allowance
from mappo.adapters.factory import Factory
from mappo.adapters.games.aec import AECGame
from mappo.adapters.games.detect import detect
from mappo.adapters.ids import resolve
from mappo.adapters.probe import probe
from mappo.adapters.python_envs import PythonEnvs
from mappo.adapters.shard import Recipe, close_env
from mappo.adapters.tasks import TaskSource, is_task
from mappo.adapters.vmas import is_vmas
from mappo.config.keys import EnvKeys
from mappo.errors import UsageError
from mappo.spec import BatchedEnv, EnvSpec

RECORDING_SECONDS = 10e-6  # what the adapter adds to a step of one environment
LEAST_SHARE_SECONDS = 500e-6  # with less to do per step, a worker costs more than it saves


class OpenEnv(BatchedEnv, Protocol):
    def render(self) -> Any:
        """Environment 0 as uint8 `[H, W, 3]`, if it was opened with `render=True`."""

    def close(self) -> None: ...


class EnvSource(Protocol):
    api: str  # in words
    spec: EnvSpec
    batched: bool  # a tensor task or VMAS, not Python environments stepped one by one
    turn_based: bool
    step_seconds: float  # of one environment; measured, so fit only for choosing workers
    state_repeats: bool  # `state()` only makes everyone's observations a second time

    def auto_workers(self, envs: int) -> int:
        """How many workers step this many environments fastest on this machine."""

    def open(self, envs: int, workers: int, *, state: bool, render: bool = False) -> OpenEnv:
        """New environments. With `state=False`, a Python environment's `state()` is not called."""


def open_source(
    keys: EnvKeys, factory: Callable[..., Any] | None, device: torch.device
) -> EnvSource:
    """Find the environment that `factory`, or else `keys.id`, names, and try one instance of it."""
    found = resolve(keys.id, factory, dict(keys.kwargs))
    source = TaskSource if found.batched else PythonSource
    return source(found, keys, torch.device(device))


class PythonSource:
    batched = False

    def __init__(self, factory: Factory, keys: EnvKeys, device: torch.device) -> None:
        self._factory, self._keys, self._device = factory, keys, device
        env = factory.build()
        try:
            if is_vmas(env) or is_task(env):
                raise UsageError(
                    f"{factory.name} returns a batch of environments, but has no num_envs "
                    "parameter. Give it (num_envs, device) and pass both on."
                )
            self._as_game = detect(env)
            game = self._as_game(env)
            findings = probe(game, keys.capacity, keys.late_masks)
        finally:
            close_env(env)
        self.api = game.api
        self.spec = findings.spec
        self.turn_based = findings.turn_based or isinstance(game, AECGame)
        self.step_seconds, self.state_repeats = findings.step_seconds, findings.state_repeats

    def auto_workers(self, envs: int) -> int:
        seconds = envs * (self.step_seconds + RECORDING_SECONDS)
        workers = min(cpu_allowance(), envs, int(seconds / LEAST_SHARE_SECONDS))
        if workers < 2 or not pool.SUPPORTED:
            return 0
        try:
            pool.pickled(self._factory)
        except UsageError:
            return 0
        largest_share = -(-envs // workers)
        return -(-envs // largest_share)  # more would only wait for the largest share

    def open(self, envs: int, workers: int, *, state: bool, render: bool = False) -> OpenEnv:
        spec = self.spec if state else replace(self.spec, state_space=None)
        keys = self._keys
        layout = _layout(spec, envs, tuple(dict.fromkeys(keys.metrics)))
        recipe = Recipe(self._factory, self._as_game, layout, keys.max_steps, render)
        env = PythonEnvs(spec, recipe, min(workers, envs), keys.timeout_seconds, self._device)
        if render:
            try:
                env.reset(0)
                env.render()
            except BaseException:
                env.close()
                raise
        return env


def _layout(spec: EnvSpec, envs: int, metrics: tuple[str, ...]) -> Layout:
    groups, start = [], 0
    for name, group in spec.groups.items():
        columns = slice(start, start + len(group.agents))
        groups.append(GroupLayout(name=name, columns=columns, **vars(group)))
        start = columns.stop
    return Layout(envs, tuple(groups), spec.state_space, metrics)
