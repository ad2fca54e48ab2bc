"""Action masks that a batched environment gives only as `observation["action_mask"]`."""

from dataclasses import replace
from typing import Any

import torch
from gymnasium.spaces import Dict, MultiBinary
from torch import Tensor

from mappo.adapters.access import Access, Adapter, access_to
from mappo.spaces import choices, leaves
from mappo.spec import EnvSpec, GroupSpec, TimeStep, View, can_cut
from mappo.trees import Tree, tree_get


class MaskedByObservation(Adapter):
    """A task whose action masks are only in `observation["action_mask"]`, given them as masks."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self._groups = {k: g for k, g in task.spec.groups.items() if mask_is_only_observed(g)}
        self.spec = spec_with_observed_masks(task.spec)

    def access(self) -> Access:
        return access_to(self.task)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)

    def reset(self, seed: int) -> View:
        return self._with_masks(self.task.reset(seed))

    @property
    def can_cut(self) -> bool:
        return can_cut(self.task)

    def cut_episodes(self, envs: Tensor) -> View:
        return self._with_masks(self.task.cut_episodes(envs))

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        step = self.task.step(actions)
        final = None if step.final is None else self._with_masks(step.final)
        return replace(step, view=self._with_masks(step.view), final=final)

    def _with_masks(self, view: View) -> View:
        groups = dict(view.groups)
        for name, group in self._groups.items():
            mask = _flat_mask(group, groups[name].observation["action_mask"])
            groups[name] = replace(groups[name], action_mask=mask)
        return replace(view, groups=groups)


def with_observed_masks(task: Any) -> Any:
    needed = any(map(mask_is_only_observed, task.spec.groups.values()))
    return MaskedByObservation(task) if needed else task


def spec_with_observed_masks(spec: EnvSpec) -> EnvSpec:
    masked = {
        name: replace(group, masked=True)
        for name, group in spec.groups.items()
        if mask_is_only_observed(group)
    }
    return replace(spec, groups=spec.groups | masked)


def mask_is_only_observed(group: GroupSpec) -> bool:
    space = group.observation_space
    observed = isinstance(space, Dict) and "action_mask" in space.spaces
    return observed and not group.masked and bool(choices(group.action_space))


def _flat_mask(group: GroupSpec, given: Tree) -> Tensor:
    space: Any = group.observation_space
    parts = leaves(space["action_mask"])
    mask = torch.cat([torch.atleast_3d(tree_get(given, x.path)).flatten(2) for x in parts], -1)
    actions = group.action_space
    if isinstance(actions, MultiBinary) and mask.shape[-1] == len(choices(actions)):
        return torch.stack([mask != 1, mask != 0], -1).flatten(2)  # Gymnasium's 0, 1 and 2
    return mask != 0
