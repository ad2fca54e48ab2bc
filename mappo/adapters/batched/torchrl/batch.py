"""Stepping a batched `EnvBase`, and resetting the environments in it whose episodes end.

An agent that is done before the others may go on earning rewards, so it stays `live` until the
episode ends. It neither observes nor acts.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import inf
from typing import Any

import torch
from torch import Tensor

from mappo.adapters.access import Access, Adapter, DirectAccess
from mappo.adapters.batched.torchrl.entries import Key
from mappo.adapters.batched.torchrl.layout import Group, find_layout
from mappo.adapters.batched.vmas import RandomStream
from mappo.adapters.factory import Factory
from mappo.adapters.mask_names import UNREAD
from mappo.config.keys import EnvConfig
from mappo.errors import UsageError, listing
from mappo.spec import EnvSpec, Outcome, Slots, TimeStep, View
from mappo.system.global_streams import OwnStreams
from mappo.system.imports import inherits
from mappo.trees import Tree, tree_map


def is_torchrl(env: Any) -> bool:
    return inherits(env, "EnvBase") and hasattr(env, "full_action_spec")


def in_series(factory: Factory, num_envs: int, device: torch.device) -> Any:
    """A batch of environments that have no batch of their own."""
    from torchrl.envs import SerialEnv

    return SerialEnv(num_envs, factory.build, device=device)


def _paths(name: str) -> tuple[Key, Key]:
    """A dot is part of an entry's name, or reaches into a nested one."""
    return (name,), tuple(name.split("."))


def _vmas_inside(env: Any) -> Any:
    """VMAS's own environment, if this is TorchRL's wrapper of one."""
    from torchrl.envs import TransformedEnv, VmasWrapper

    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env._env if isinstance(env, VmasWrapper) else None


class TorchRLEnv(Adapter):
    def __init__(self, env: Any, config: EnvConfig, device: torch.device) -> None:
        if len(env.batch_size) != 1:
            raise UsageError(
                f"The TorchRL environment has the batch_size {tuple(env.batch_size)}. Give it the "
                "batch_size (num_envs,)."
            )
        self._env, self._config, self._device = env, config, device
        self._vmas_stream: Any = RandomStream(device) if "vmas" in sys.modules else nullcontext()
        self._streams, self._vmas = OwnStreams(0), _vmas_inside(env)
        with self._stepping():
            env.reset()  # a SerialEnv has its environments' attributes only once it has started
        self._layout = layout = find_layout(env)
        self.num_envs: int = env.batch_size[0]
        groups = {name: group.spec for name, group in layout.groups.items()}
        self.spec = EnvSpec(groups, layout.state.space if layout.state else None)
        self.readings: list[str] = []
        if layout.unused:
            self.readings.append(
                f"No agent sees {listing(layout.unused)}. An agent sees its group's entries, and "
                "the critic also 'state'; move others there with a RenameTransform."
            )
        self.doubts = [
            f"The entry {key} looks like an action mask, {UNREAD} To obey it, move it to "
            f"{(*group.node, 'action_mask')} with a RenameTransform."
            for group in layout.groups.values()
            for key in group.unread_masks
        ]
        for setting in ("metrics", "signals"):
            for key in getattr(config, setting):
                self._check_reported(setting, key)

    def access(self) -> Access:
        return DirectAccess(self, self._env)

    def reset(self, seed: int) -> View:
        self._streams = OwnStreams(seed)
        with self._stepping():
            self._env.set_seed(seed)
            self._data = self._env.reset()
        everywhere = torch.ones(self.num_envs, dtype=torch.bool, device=self._device)
        self._age = torch.zeros_like(everywhere, dtype=torch.int64)
        groups = self._layout.groups.items()
        self._dead = {name: ~everywhere[:, None].expand(self._shape(g)) for name, g in groups}
        return self._view(self._data, everywhere, first=everywhere)

    def cut_episodes(self, envs: Tensor) -> View:
        self._restart(envs)
        return self._view(self._data, envs, first=envs)

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        groups = self._layout.groups
        for name, group in groups.items():
            group.action.write(self._data, actions[name])
        with self._stepping():
            stepped = self._env.step(self._data)
        after, self._age = stepped["next"], self._age + 1
        at_limit = self._age >= (self._config.max_steps or inf)
        ended, over = self._everyone(after, "done") | at_limit, self._terminations(after)
        terminated = ended & over & ~at_limit
        truncated, outcomes = ended & ~terminated, {}
        for name, group in groups.items():
            shape, done = self._shape(group), self._flag(after, group, "done", False)
            # At the end everyone is done. Those have died who terminate while the game does not.
            died = self._flag(after, group, "terminated", False) & ~over[:, None]
            self._dead[name] = torch.where(ended[:, None], self._dead[name] | died, done)
            waits = ~self._flag(after, group, "mask", True) & ~done & ~terminated[:, None]
            ends, cut = (x[:, None].expand(shape) for x in (terminated, truncated))
            outcomes[name] = Outcome(self._numbers(after, group.reward, shape), ends, cut, waits)
        final = self._view(after, ~terminated, ended & False) if truncated.any() else None
        metrics = {key: self._metric(after, key) for key in self._config.metrics}
        signals = {name: self._signals(after, group) for name, group in groups.items()}

        self._data = self._env.step_mdp(stepped)
        if ended.any():
            self._restart(ended)
        view = self._view(self._data, ended | True, first=ended)
        return TimeStep(view, outcomes, final, metrics, signals if self._config.signals else {})

    def render(self) -> None:
        raise UsageError("mappo draws no frames of TorchRL's environments. Leave out the video.")

    def close(self) -> None:
        threads = torch.get_num_threads()
        self._env.close(raise_if_closed=False)
        torch.set_num_threads(threads)  # which closing a SerialEnv raises

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Most such environments seed the global random streams, and draw from them."""
        with self._streams.in_use(), self._vmas_stream:
            yield

    def _terminations(self, data: Any) -> Tensor:
        """TorchRL reports VMAS's time limit as one too, so there the scenario is asked."""
        over, vmas = self._everyone(data, "terminated"), self._vmas
        if vmas is None or vmas.max_steps is None or not over.any():
            return over
        with self._stepping():
            timed_out = (vmas.steps >= vmas.max_steps) & ~vmas.scenario.done()
        return over & ~timed_out.to(self._device)

    def _everyone(self, data: Any, flag: str) -> Tensor:
        """The environment's own flag, or else whether all agents have theirs up."""
        keys = [(flag,)] if (flag,) in self._layout.keys else self._keys_ending_in(flag)
        return torch.cat([self._rows(data, key) for key in keys], 1).all(1)

    def _restart(self, ended: Tensor) -> None:
        for key, done_keys in zip(self._env.reset_keys, self._env.done_keys_groups, strict=True):
            like = self._data[done_keys[0]]
            self._data[key] = ended.view(-1, *[1] * (like.ndim - 1)).expand(like.shape).to(like)
        with self._stepping():
            self._data = self._env.reset(self._data, select_reset_only=True)
        self._age = self._age * ~ended
        self._dead = {name: dead & ~ended[:, None] for name, dead in self._dead.items()}

    def _view(self, data: Any, live: Tensor, first: Tensor) -> View:
        groups, state = {}, self._layout.state
        for name, group in self._layout.groups.items():
            shape, mask = self._shape(group), None
            seen = group.observation.read(data, self._device)
            seen = tree_map(lambda x, shape=shape: x.expand(*shape, *x.shape[2:]), seen)
            observed = live[:, None] & ~self._dead[name]
            acting = observed & self._flag(data, group, "mask", True)
            if group.spec.masked:
                mask = self._rows(data, (*group.node, "action_mask")).view(*shape, -1) != 0
            lives, starts = (x[:, None].expand(shape) for x in (live, first))
            groups[name] = Slots(seen, lives, observed, acting, starts, mask)
        world = state and tree_map(lambda x: x[:, 0], state.read(data, self._device))
        return View(groups, first, world)

    def _metric(self, data: Any, name: str) -> Tensor:
        rows = [self._rows(data, key).float() for key in self._keys_ending_in(name)]
        return torch.cat(rows, 1).mean(1)

    def _signals(self, data: Any, group: Group) -> dict[str, Tensor]:
        signals, shape = {}, self._shape(group)
        for name in self._config.signals:
            nodes = (*group.node, "info"), group.node, ("info",), ()
            places = [(*node, *path) for node in nodes for path in _paths(name)]
            if key := next((key for key in places if key in self._layout.keys), None):
                signals[name] = self._numbers(data, key, shape)
        return signals

    def _check_reported(self, setting: str, name: str) -> None:
        if not self._keys_ending_in(name):
            known = listing(sorted({key[-1] for key in self._layout.keys}), 20)
            raise UsageError(f"env.{setting}: the environment has no entry {name!r}, only {known}.")

    def _keys_ending_in(self, name: str) -> list[Key]:
        paths = _paths(name)
        return sorted(k for k in self._layout.keys if any(k[-len(x) :] == x for x in paths))

    def _flag(self, data: Any, group: Group, name: str, default: bool) -> Tensor:
        """`[B, A]`, from the group's own entry if it has one."""
        key, shape = (*group.node, name), self._shape(group)
        if group.node and key in self._layout.keys:
            return (self._rows(data, key) != 0).expand(shape)
        return torch.full(shape, default, device=self._device)

    def _numbers(self, data: Any, key: Key, shape: tuple[int, int]) -> Tensor:
        rows = self._rows(data, key)
        if rows.shape[1] not in (1, shape[1]):
            raise UsageError(
                f"The entry {key} has the shape {tuple(data[key].shape)}, but must be one number "
                "for each agent, or one for all."
            )
        return rows.to(torch.float32, copy=True).expand(shape)

    def _rows(self, data: Any, key: Key) -> Tensor:
        return data[key].reshape(self.num_envs, -1).to(self._device)

    def _shape(self, group: Group) -> tuple[int, int]:
        return self.num_envs, len(group.spec.agents)
