"""Evaluation's environments, which play the same episodes each time and disturb nobody's draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from mappo.adapters.sources.declarations import EnvSource, OpenEnv
from mappo.adapters.wrappers import EmptySlotRewards, regrouped
from mappo.spec import BatchedEnv, EnvSpec, View
from mappo.system.torch_state import borrowed_torch_stream
from mappo.trees import tree_items


class SeededEnvs:
    """Opened when first needed, and kept until `close`."""

    def __init__(
        self, source: EnvSource, spec: EnvSpec, device: torch.device, envs: int, render: bool
    ) -> None:
        self._source, self._spec, self._device = source, spec, device
        self._envs, self._render = envs, render
        self._opened: OpenEnv | None = None
        self._starts: dict[tuple[int, int], list[Tensor]] = {}  # of new environments, by seeds
        self._repeatable = True  # new environments start alike from the same seeds

    def start(self, env_seed: int, global_seed: int) -> tuple[BatchedEnv, View]:
        """Reset them. It seeds the global streams, so call it inside `own_global_randomness`.

        Some environments carry state from one episode into the next, whatever the seed. If that
        shows in their first observations, they are built anew.
        """
        seeds = env_seed, global_seed
        if self._opened is not None:
            env, view = self._reset(self._opened, *seeds)
            if not self._repeatable or _same(self._starts.get(seeds), _seen(view)):
                return env, view
            self.close()
        seed_global_streams(global_seed ^ 1, self._device)  # a constructor may draw too
        self._opened = self._source.open_for_evaluation(self._envs, self._render)
        env, view = self._reset(self._opened, *seeds)
        seen = _seen(view)
        self._repeatable = _same(self._starts.setdefault(seeds, seen), seen)
        return env, view

    def render(self) -> np.ndarray | None:
        """Environment 0, if pictures were asked for."""
        return self._opened.render() if self._render and self._opened is not None else None

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.close()

    def _reset(self, opened: OpenEnv, env_seed: int, global_seed: int) -> tuple[BatchedEnv, View]:
        seed_global_streams(global_seed, self._device)
        env = EmptySlotRewards(regrouped(opened, self._spec, self._device))
        return env, env.reset(env_seed)


def _seen(view: View) -> list[Tensor]:
    """A copy of the real observations. Other slots may hold what an earlier episode left."""
    groups = view.groups.values()
    return [x[slots.observed] for slots in groups for _, x in tree_items(slots.observation)]


def _same(one: list[Tensor] | None, other: list[Tensor]) -> bool:
    return one is not None and all(map(torch.equal, one, other))


@contextmanager
def own_global_randomness(device: torch.device) -> Iterator[None]:
    """Some environments draw from the global streams, where the caller's draws must not move."""
    with borrowed_torch_stream(device):
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def seed_global_streams(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
