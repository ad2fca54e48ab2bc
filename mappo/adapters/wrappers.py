"""Batched environments that present another one differently."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo.spaces import choices
from mappo.spec import BatchedEnv, EnvSpec, Outcome, Slots, TimeStep, View
from mappo.trees import Tree, tree_map


def regrouped(env: BatchedEnv, spec: EnvSpec, device: torch.device) -> BatchedEnv:
    """The environment with its agents in the groups of `spec`."""
    mine, wanted = ({k: g.agents for k, g in s.groups.items()} for s in (env.spec, spec))
    return env if mine == wanted else _Regrouped(env, spec, device)


@replayable
class _Regrouped:
    def __init__(self, env: Any, spec: EnvSpec, device: torch.device) -> None:
        self.env, self.spec, self.num_envs = env, spec, env.num_envs
        self._outward = _Shuffle(env.spec, spec, device)
        self._inward = _Shuffle(spec, env.spec, device)

    def reset(self, seed: int) -> View:
        return self._view(self.env.reset(seed))

    def cut_episodes(self, envs: Tensor) -> View:
        return self._view(self.env.cut_episodes(envs))

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        step = self.env.step(self._inward(actions))
        final = step.final and self._view(step.final)
        outcomes, signals = self._outward(step.outcomes), self._signals(step)
        view = self._view(step.view)
        return replace(step, view=view, outcomes=outcomes, final=final, signals=signals)

    def _signals(self, step: TimeStep) -> dict[str, dict[str, Tensor]]:
        """Agents with and without a signal may land in one group."""
        keys = dict.fromkeys(key for given in step.signals.values() for key in given)
        if not keys:
            return {}
        filled = {
            name: dict.fromkeys(keys, torch.zeros_like(x.reward)) | step.signals.get(name, {})
            for name, x in step.outcomes.items()
        }
        return self._outward(filled)

    def _view(self, view: View) -> View:
        groups = self._outward({name: self._with_mask(name, s) for name, s in view.groups.items()})
        for name, group in self.spec.groups.items():
            if not group.masked:
                groups[name] = replace(groups[name], action_mask=None)
        return replace(view, groups=groups)

    def _with_mask(self, name: str, slots: Slots) -> Slots:
        """Agents with and without masks may land in one group."""
        if slots.action_mask is not None:
            return slots
        width = sum(choices(self.env.spec.groups[name].action_space))
        return replace(slots, action_mask=slots.live.new_ones(()).expand(*slots.live.shape, width))


@replayable
class _Shuffle:
    """Moves `[B, A, ...]` trees from one grouping of the same agents to another."""

    def __init__(self, source: EnvSpec, target: EnvSpec, device: torch.device) -> None:
        self._plans: dict[str, tuple[list[str], Tensor]] = {}
        for name, group in target.groups.items():
            parts = [
                k for k, g in source.groups.items() if not set(g.agents).isdisjoint(group.agents)
            ]
            agents = [agent for part in parts for agent in source.groups[part].agents]
            place = {agent: index for index, agent in enumerate(agents)}
            self._plans[name] = parts, torch.tensor([place[a] for a in group.agents], device=device)

    def __call__(self, trees: dict[str, Any]) -> dict[str, Any]:
        return {
            name: tree_map(
                lambda *xs, index=index: torch.cat(xs, 1).index_select(1, index),
                *[trees[part] for part in parts],
            )
            for name, (parts, index) in self._plans.items()
        }


@replayable
class EmptySlotRewards:
    """An environment may leave NaN as an empty slot's reward or signal. Here it becomes 0."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env, self.spec, self.num_envs = env, env.spec, env.num_envs
        self.live: dict[str, Tensor] = {}  # [B, A] before the next step

    def reset(self, seed: int) -> View:
        view = self.env.reset(seed)
        self.live = {name: slots.live.clone() for name, slots in view.groups.items()}
        return view

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        step, outcomes, signals = self.env.step(actions), {}, {}
        for name, live in self.live.items():
            x = step.outcomes[name]
            outcomes[name] = Outcome(_cleaned(x.reward, live), x.terminated, x.truncated, x.waits)
            if name in step.signals:
                signals[name] = {key: _cleaned(y, live) for key, y in step.signals[name].items()}
            live.copy_(step.view.groups[name].live)
        return TimeStep(step.view, outcomes, step.final, step.metrics, signals, step.abandoned)


def _cleaned(values: Tensor, live: Tensor) -> Tensor:
    return torch.where(live, values, values.nan_to_num(0, 0, 0))


@replayable
class TerminalTimeLimits:
    """`env.time_limit=terminal`: the horizon is part of the task, so nothing follows it."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env, self.spec, self.num_envs = env, env.spec, env.num_envs

    def reset(self, seed: int) -> View:
        return self.env.reset(seed)

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        step = self.env.step(actions)
        outcomes = {}
        for name, x in step.outcomes.items():
            # An episode that a crash has cut did not reach the horizon, so it stays truncated.
            cut = x.truncated & (False if step.abandoned is None else step.abandoned[:, None])
            outcomes[name] = replace(
                x, terminated=x.terminated | (x.truncated ^ cut), truncated=cut
            )
        return replace(
            step, outcomes=outcomes, final=None if step.abandoned is None else step.final
        )
