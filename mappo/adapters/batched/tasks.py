"""Random play of a batched environment, as the events that the probe follows."""

from collections.abc import Iterator
from itertools import compress, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mappo.adapters.batched.protocol_checks import ProtocolChecker
from mappo.adapters.masks import MaskReader, random_action
from mappo.adapters.native import stack_values
from mappo.adapters.probe import Fault, Play, Reading, Step
from mappo.adapters.space_error import SpaceError
from mappo.adapters.values import not_finite
from mappo.spec import AgentID, BatchedEnv, EnvSpec, GroupSpec, Slots, View
from mappo.trees import Tree, tree_map


def play_batch(env: BatchedEnv, device: torch.device, name: str) -> Play:
    """It has no end. A record that is not what the spec promises is refused at once."""
    spec, rng = env.spec, np.random.default_rng(0)
    view = env.reset(0)
    ProtocolChecker(spec, env.num_envs, device, f"{name}: reset()").view(view)
    for taken in count():
        yield from _readings(spec, view, f"step {taken}")
        groups = view.groups
        live = {key: slots.live.clone() for key, slots in groups.items()}
        acted = [x for key, g in spec.groups.items() for x in acting_agents(g, groups[key].acting)]
        step = env.step(
            {key: random_actions(g, groups[key], rng) for key, g in spec.groups.items()}
        )
        ProtocolChecker(spec, env.num_envs, device, f"{name}: step()").step(step)
        rewards = {key: x.reward.detach() for key, x in step.outcomes.items()}
        for key, reward in rewards.items():
            if not np.isfinite(paid := reward[live[key]].cpu().numpy()).all():
                yield Fault(f"group {key!r}", not_finite("reward", paid), f"step {taken + 1}")
        view = step.view
        yield Step(
            torch.cat(list(rewards.values()), 1).nan_to_num(0).tolist(),  # NaN is an empty slot's
            acted,
            ended=int(view.first.sum()),
            count=env.num_envs,
            waited=any(bool(outcome.waits.any()) for outcome in step.outcomes.values()),
            signals={key for given in step.signals.values() for key in given},
        )


def acting_agents(group: GroupSpec, acting: Tensor) -> list[AgentID]:
    """Those that act anywhere in `acting [..., A]`."""
    return list(compress(group.agents, acting.flatten(0, -2).any(0).tolist()))


def _readings(spec: EnvSpec, view: View, when: str) -> Iterator[Reading | Fault]:
    for key, group in spec.groups.items():
        owner, slots, reader = f"group {key!r}", view.groups[key], MaskReader(group.action_space)
        seen = _rows(slots.observation, slots.observed)
        yield Reading(owner, "observation", group.observation_space, seen, when, stacked=True)
        try:
            for mask in () if slots.action_mask is None else _rows(slots.action_mask, slots.acting):
                reader.check_legal(mask)
        except SpaceError as error:
            yield Fault(owner, error, when)
    if spec.state_space is not None:
        state = _rows(view.state, torch.ones_like(view.first))
        yield Reading("", "state", spec.state_space, state, when, stacked=True)


def _rows(tree: Tree, chosen: Tensor) -> Any:
    """A part that the space does not declare may have any shape, and stays as it is."""

    def rows(x: Tensor) -> Any:
        fits = isinstance(x, Tensor) and x.shape[: chosen.ndim] == chosen.shape
        return x[chosen].detach().cpu().numpy() if fits else x

    return tree_map(rows, tree)


def is_task(env: Any) -> bool:
    return isinstance(getattr(env, "spec", None), EnvSpec)


def random_actions(group: GroupSpec, slots: Slots, rng: np.random.Generator) -> Tree:
    acting = slots.acting.flatten().tolist()
    masks: list[Any] = [None] * len(acting)
    if slots.action_mask is not None:
        rows = slots.action_mask.flatten(0, 1).cpu().numpy()
        masks = [row if acts else None for row, acts in zip(rows, acting, strict=True)]
    values = [random_action(group.action_space, mask, rng) for mask in masks]
    tree = stack_values(group.action_space, values)
    return tree_map(lambda x: x.unflatten(0, slots.acting.shape).to(slots.acting.device), tree)
