"""VMAS as a `BatchedEnv`. Its tensors stay on their device."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from mappo.adapters.access import Access, Adapter, DirectAccess
from mappo.adapters.batched.vmas_resets import Merging, Resets
from mappo.adapters.batched.vmas_state import where_ended
from mappo.adapters.signals import never_came, not_a_signal
from mappo.adapters.space_error import moment
from mappo.adapters.values import entry, not_finite
from mappo.config.keys import EnvConfig
from mappo.errors import MappoWarning, UsageError, listing
from mappo.groups import auto_groups
from mappo.spec import AgentID, EnvSpec, Outcome, Slots, TimeStep, View
from mappo.trees import Tree, path_name, tree_items, tree_map

DEFAULT_MAX_STEPS = 100  # VMAS has no limit of its own, and many scenarios never end


def is_vmas(env: Any) -> bool:
    return hasattr(type(env), "vmas_random_state")


class RandomStream:
    """Within `with`, VMAS draws from this stream and leaves everyone else's alone.

    VMAS keeps one stream for all its instances, and on a GPU it draws from torch's global one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [
            torch.Generator().manual_seed(0).get_state(),
            np.random.RandomState(0).get_state(),
            random.Random(0).getstate(),
        ]
        if device.type == "cuda":
            self._gpu_state = torch.Generator(device).manual_seed(0).get_state()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        shared = sys.modules["vmas.simulator.environment"].Environment.vmas_random_state
        shared[:], self._states = self._states, shared[:]
        if self._device.type == "cuda":
            other = torch.cuda.get_rng_state(self._device)
            torch.cuda.set_rng_state(self._gpu_state, self._device)
            self._gpu_state = other


@contextmanager
def building_vmas(device: torch.device) -> Iterator[None]:
    """Around a factory that may make a VMAS environment, which only warns of a misspelt setting."""
    if "vmas" not in sys.modules:
        yield
        return
    with RandomStream(device), warnings.catch_warnings():
        warnings.filterwarnings("error", "Scenario kwargs")
        yield


class VmasEnv(Adapter):
    def __init__(self, env: Any, config: EnvConfig, merging: Merging) -> None:
        self._env, self._metrics, self._signal_keys = env, config.metrics, config.signals
        self._limit_wins = config.max_steps is not None
        self._stream = RandomStream(env.device)
        env.max_steps = config.max_steps or env.max_steps or DEFAULT_MAX_STEPS
        env.terminated_truncated, env.dict_spaces = True, False

        names = [agent.name for agent in env.agents]
        if len(set(names)) < len(names):
            names = [f"{name}_{i}" for i, name in enumerate(names)]
        with self._stream:
            self._resets = Resets(env, merging)
            observations = self._observe()
        pairs: dict[AgentID, tuple[Space, Space]] = {
            name: (
                _converted(env.get_agent_observation_space(agent, observation)),
                _converted(env.get_agent_action_space(agent)),
            )
            for name, agent, observation in zip(names, env.agents, observations, strict=True)
        }
        self._names = names
        self.num_envs: int = env.num_envs
        self.spec = EnvSpec(auto_groups(pairs))
        self._members = {
            key: [names.index(agent) for agent in group.agents]
            for key, group in self.spec.groups.items()
        }
        self._nowhere = torch.zeros(self.num_envs, dtype=torch.bool, device=env.device)

    def access(self) -> Access:
        return DirectAccess(self, self._env)

    def reset(self, seed: int) -> View:
        with self._stream:
            observations = self._env.reset(seed=random.Random(int(seed)).getrandbits(32))
        return self._view(observations, first=~self._nowhere)

    def cut_episodes(self, envs: Tensor) -> View:
        with self._stream:
            return self._view(self._restart(envs, None), first=envs)

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        joint = {
            index: actions[key][:, slot].reshape(self.num_envs, -1)
            for key, members in self._members.items()
            for slot, index in enumerate(members)
        }
        with self._stream:
            result = self._env.step([joint[index] for index in sorted(joint)])
            before, rewards, terminated, truncated, infos = result
            self._check_finite(before, rewards)
            signals = self._signals(infos) if self._signal_keys else {}
            if self._limit_wins:
                terminated = terminated & ~truncated
            truncated = truncated & ~terminated
            ended = terminated | truncated
            after = self._restart(ended, before)
        outcomes = {}
        for key, members in self._members.items():
            reward = torch.stack([rewards[i].reshape(-1) for i in members], 1).float()
            flags = (_per_slot(x, members) for x in (terminated, truncated, self._nowhere))
            outcomes[key] = Outcome(reward, *flags)
        final = self._view(before, self._nowhere, ~terminated) if truncated.any() else None
        metrics = {key: self._metric(infos, key) for key in self._metrics}
        return TimeStep(self._view(after, first=ended), outcomes, final, metrics, signals)

    def render(self) -> np.ndarray:
        try:
            return np.ascontiguousarray(self._env.render(mode="rgb_array"))
        except Exception as error:  # pyglet raises several types of its own
            raise UsageError(
                f"VMAS could not draw a frame ({error}). It needs OpenGL and a display: on a "
                "server, run under xvfb-run."
            ) from None

    def close(self) -> None:
        if self._env.viewer is not None:
            self._env.viewer.close()

    def _check_finite(self, observations: list[Tree], rewards: list[Tensor]) -> None:
        """Here, because on the next step VMAS would only assert that the actions are NaN."""
        parts = list(tree_items({"observation": tuple(observations), "reward": tuple(rewards)}))
        if torch.cat([values.flatten() for _, values in parts]).isfinite().all():
            return
        for (field, member, *path), values in parts:
            # VMAS declares every observation as unbounded, so infinity lies inside its space.
            wrong = values.isnan() if field == "observation" else ~values.isfinite()
            for index, *_ in wrong.nonzero()[:1].tolist():
                error = not_finite(path_name(field, tuple(path)), values[index].cpu().numpy())
                when = moment(int(self._env.steps[index]), index)
                raise error.error(f"agent {self._names[member]!r}", f"{when} returned")

    def _restart(self, ended: Tensor, observations: list[Tree] | None) -> list[Tree]:
        """Reset the environments that ended. The others keep their `observations`, if given."""
        indices = ended.nonzero().flatten().tolist()
        if len(indices) == self.num_envs:
            return self._env.reset()
        if observations and not indices:
            return observations
        self._resets.reset(ended, indices)
        if not observations:
            return self._observe()
        fresh = tuple(self._observe())
        return list(tree_map(partial(where_ended, ended), fresh, tuple(observations)))

    def _observe(self) -> list[Tree]:
        return self._env.get_from_scenario(
            get_observations=True, get_rewards=False, get_infos=False, get_dones=False
        )[0]

    def _view(self, observations: list[Tree], first: Tensor, live: Tensor | None = None) -> View:
        groups = {}
        for key, members in self._members.items():
            trees = [observations[index] for index in members]
            observation = tree_map(lambda *parts: torch.stack(parts, 1).float(), *trees)
            there = _per_slot(~self._nowhere if live is None else live, members)
            groups[key] = Slots(observation, there, there, there, _per_slot(first, members))
        return View(groups, first)

    def _signals(self, infos: list[dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        signals: dict[str, dict[str, Tensor]] = {name: {} for name in self._members}
        for key in self._signal_keys:
            if all(entry(info, key) is None for info in infos):
                message = never_came(key, "this scenario's infos", set().union(*infos))
                warnings.warn(message, MappoWarning, stacklevel=1)
            for name, members in self._members.items():
                signals[name][key] = torch.stack([self._signal(infos, i, key) for i in members], 1)
        return signals

    def _signal(self, infos: list[dict[str, Tensor]], member: int, key: str) -> Tensor:
        if (value := entry(infos[member], key)) is None:
            value = self._nowhere
        if not isinstance(value, Tensor) or value.numel() not in (1, self.num_envs):
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
            error = not_a_signal(f"infos[{key!r}]", got)
            raise error.error(f"agent {self._names[member]!r}", "the scenario returned")
        return value.float().flatten().expand(self.num_envs)

    def _metric(self, infos: list[dict[str, Tensor]], key: str) -> Tensor:
        given = [x for info in infos if (x := entry(info, key)) is not None]
        if not all(isinstance(x, Tensor) for x in given):
            raise UsageError(
                f"env.metrics: infos[{key!r}] is no tensor. Name a number inside it, as {key}.NAME."
            )
        values = [x.float().reshape(self.num_envs, -1).mean(1) for x in given]
        if not values:
            known = listing(sorted({name for info in infos for name in info})) or "none"
            message = f"env.metrics: this scenario's infos have no {key!r}. Their keys: {known}."
            warnings.warn(message, MappoWarning, stacklevel=1)
            return torch.full((self.num_envs,), torch.nan, device=self._env.device)
        return torch.stack(values).mean(0)


def _per_slot(flag: Tensor, members: list[int]) -> Tensor:
    return flag[:, None].repeat(1, len(members))


def _converted(space: Any) -> Space:
    """VMAS declares its spaces with the old `gym` package."""
    kind = type(space).__name__
    if kind == "Dict":
        return spaces.Dict({key: _converted(child) for key, child in space.spaces.items()})
    if kind == "Box":
        return spaces.Box(space.low, space.high, space.shape, np.float32)
    return spaces.Discrete(space.n) if kind == "Discrete" else spaces.MultiDiscrete(space.nvec)
