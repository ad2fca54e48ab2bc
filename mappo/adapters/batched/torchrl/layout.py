"""Where an environment keeps each group's entries, found from its specs."""

from dataclasses import dataclass
from math import prod
from typing import Any

from mappo.adapters.batched.observed_masks import mask_is_only_observed
from mappo.adapters.batched.torchrl.entries import Entries, Key, specs_by_key
from mappo.adapters.mask_names import sounds_like_a_mask
from mappo.errors import UsageError
from mappo.groups import stem
from mappo.spaces import choices
from mappo.spec import GroupSpec

# TorchRL declares these among the observations. The last four come from its transforms.
_NOT_OBSERVED = {"info", "mask", "action_mask"}
_NOT_OBSERVED |= {"episode_reward", "is_init", "step_count", "traj_count"}


@dataclass(frozen=True)
class Group:
    node: Key  # the key that holds its entries; empty for an environment of one agent
    spec: GroupSpec
    observation: Entries
    action: Entries
    reward: Key
    unread_masks: list[Key]  # entries that look like its action mask


@dataclass(frozen=True)
class EntryLayout:
    groups: dict[str, Group]
    state: Entries | None
    keys: frozenset[Key]  # all that a step returns
    unused: list[Key]  # observations that no agent is given


def find_layout(env: Any) -> EntryLayout:
    observations, actions, rewards, dones = (
        specs_by_key(getattr(env, f"full_{kind}_spec"))
        for kind in ("observation", "action", "reward", "done")
    )
    nodes = list(dict.fromkeys(map(_node, actions)))
    if not nodes or (() in nodes and len(nodes) > 1):
        raise UsageError(
            f"The environment's action keys are {list(actions)}. Give it one 'action', or one "
            "(GROUP, 'action') for each group of agents."
        )
    groups = {"_".join(x) or "agent": _group(env, x, observations, actions, rewards) for x in nodes}
    state = _under(("state",), observations) if nodes != [()] else {}
    used = {key for group in groups.values() for key in group.observation.specs} | set(state)
    unused = [key for key in observations if key not in used and _NOT_OBSERVED.isdisjoint(key)]
    keys = frozenset([*observations, *rewards, *dones])
    return EntryLayout(groups, Entries.of(state, 1, axes=1) if state else None, keys, unused)


def _group(
    env: Any,
    node: Key,
    observations: dict[Key, Any],
    actions: dict[Key, Any],
    rewards: dict[Key, Any],
) -> Group:
    agents, axes = _agents(env, node)
    action = Entries.of(
        {k: x for k, x in actions.items() if _node(k) == node}, len(node), axes, True
    )
    own = _under(node, observations)
    if own := {key: x for key, x in own.items() if key[len(node)] not in _NOT_OBSERVED}:
        observation = Entries.of(own, len(node), axes)
    elif shared := _under(("observation",), observations):
        observation = Entries.of(shared, 0, axes=1)
    else:
        raise UsageError(
            f"The environment observes only {list(observations)}, which leaves {agents[0]!r} "
            f"nothing to see. Give it an entry {(*node, 'observation')}."
        )

    mask, width = observations.get((*node, "action_mask")), sum(choices(action.space))
    if mask is not None and width and prod(mask.shape[1:]) != len(agents) * width:
        raise UsageError(
            f"{(*node, 'action_mask')} has the shape {tuple(mask.shape)}, but needs one flag for "
            f"each of an agent's {width} choices."
        )
    spec = GroupSpec(agents, observation.space, action.space, mask is not None and width > 0)
    turns = observations.get((*node, "mask")) if node else None
    if turns is not None and prod(turns.shape[1:]) not in (1, len(agents)):
        raise UsageError(
            f"{(*node, 'mask')} says whose turn it is, so it needs one flag for each agent, but "
            f"has the shape {tuple(turns.shape)}. Name an action mask {(*node, 'action_mask')}."
        )
    reward = _reward_key(node, len(agents), rewards)
    return Group(node, spec, observation, action, reward, _unread_masks(node, spec, observations))


def _unread_masks(node: Key, group: GroupSpec, observations: dict[Key, Any]) -> list[Key]:
    """Among the group's own entries, those at the root, and those in the root's "info"."""
    width = sum(choices(group.action_space))
    if group.masked or not width or mask_is_only_observed(group):
        return []
    return [
        key
        for key, spec in observations.items()
        if (key[: len(node)] == node or key[:-1] in ((), ("info",)))
        and (not node or key != (*node, "mask"))
        and sounds_like_a_mask(key[-1])
        and prod(spec.shape[1:]) in (width, len(group.agents) * width)
    ]


def _node(action: Key) -> Key:
    return action[: action.index("action")] if "action" in action else action[:-1]


def _under(node: Key, specs: dict[Key, Any]) -> dict[Key, Any]:
    return {key: spec for key, spec in specs.items() if key[: len(node)] == node}


def _agents(env: Any, node: Key) -> tuple[tuple[str, ...], int]:
    """A group's agents, and the number of axes before one agent's value."""
    if not node:
        return ("agent_0",), 1
    name, shape = "_".join(node), env.full_action_spec[node].shape
    if len(shape) == 1:
        return (name,), 1
    named = getattr(env, "group_map", None)
    if isinstance(named, list):  # as a SerialEnv gives it, for each of its environments
        named = named[0]
    if isinstance(named, dict) and len(named.get(name, ())) == shape[1]:
        return tuple(named[name]), 2
    numbered = stem(name) != name
    return tuple(f"{name}_agent_{i}" if numbered else f"{name}_{i}" for i in range(shape[1])), 2


def _reward_key(node: Key, agents: int, rewards: dict[Key, Any]) -> Key:
    """The group's own reward, or else the one that all share."""
    found = [key for key in rewards if key[:-1] == node] or [k for k in rewards if len(k) == 1]
    if len(found) != 1 or prod(rewards[found[0]].shape[1:]) not in (1, agents):
        shapes = {key: tuple(spec.shape) for key, spec in rewards.items()}
        raise UsageError(
            f"The {agents} agent(s) that act by {(*node, 'action')} need one reward each, but the "
            f"rewards are {shapes}. Sum them into one, and give the Composite of a group of "
            "several agents the shape (num_envs, agents)."
        )
    return found[0]
