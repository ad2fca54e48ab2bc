"""Between a loop and its checkpoints: taking one, resuming from one, or borrowing its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mappo.errors import UsageError
from mappo.run import checkpoints, policy_file
from mappo.run.checkpoints import Checkpoint, Counters
from mappo.run.files import unpack
from mappo.training.loop import Loop
from mappo.trees import tree_map

Tensors = Mapping[str, Tensor]


def snapshot(loop: Loop, counters: Counters, policy: dict[str, Any], gather: bool) -> Checkpoint:
    """A copy of the loop's state. With several ranks it holds episodes only if all `gather`."""
    episodes: list[dict[str, Tensor]] = [{}] * loop.ranks.size
    if loop.ranks.size == 1:
        episodes = [tree_map(torch.clone, loop.episode_state())]
    elif gather:
        episodes = loop.ranks.gather(tree_map(Tensor.cpu, loop.episode_state()))
    shared = tree_map(torch.clone, loop.shared_state())
    return Checkpoint(counters, policy, shared, episodes, loop.generator.device.type)


def roll_back(loop: Loop, checkpoint: Checkpoint) -> None:
    """Undo what an unfinished update did to the networks."""
    _copy(loop.shared_state(), checkpoint.shared)


def start(loop: Loop, checkpoint: Checkpoint | None) -> list[str]:
    """Bring a new loop to where its run stands. Returns what the user should be told."""
    if checkpoint is not None:
        return _resume(loop, checkpoint)
    loop.prime()
    return _warm_start(loop, loop.config.init_from) if loop.config.init_from else []


def _resume(loop: Loop, checkpoint: Checkpoint) -> list[str]:
    if mismatch := _mismatch(loop.shared_state(), checkpoint.shared):
        raise UsageError(
            f"The checkpoint does not fit this run: {mismatch}. Keep the run's spaces and groups. "
            "A run that was given its models in code needs them again: Trainer.resume(run, "
            "encoder=...)."
        )
    _copy(loop.shared_state(), checkpoint.shared)
    ranks, device = loop.ranks, loop.generator.device.type
    if not loop.can_save_episodes:
        why = "This environment's state cannot be saved"
    elif (len(checkpoint.episodes), checkpoint.device) != (ranks.size, device):
        why = "The checkpoint is from another kind of device or number of ranks"
    elif not checkpoint.episodes[ranks.rank]:
        why = "The run stopped before its environments' state was saved"
    elif checkpoint.episodes[ranks.rank].keys() != loop.episode_state().keys():
        why = "This environment's state has other parts than the saved one"
    else:
        loop.load_episode_state(checkpoint.episodes[ranks.rank])
        return []
    return [f"{why}, so episodes restart. Weights, optimisers and schedules carry on."]


def _warm_start(loop: Loop, source: str) -> list[str]:
    """Take the actors and normalisers of `source`, and its critic if that fits."""
    policy, saved = _read_weights(Path(source).expanduser())
    live, trained = loop.shared_state(), loop.networks.trained
    known = [name for name in trained if name in policy["groups"]]
    if not known:
        raise UsageError(
            f"init_from={source} has the groups {', '.join(policy['groups'])}, but this run trains "
            f"{', '.join(trained)}. Give them the same names with the key groups."
        )
    actors = tuple(map(policy_file.actor_prefix, known))
    mismatch = _mismatch(_under(actors, live), _under(actors, saved))
    if (activation := policy["model"]["activation"]) != loop.config.model.activation:
        mismatch = f"its model.activation is {activation}"
    if mismatch:
        raise UsageError(
            f"init_from={source} does not fit this run: {mismatch}. Use the same spaces, groups "
            "and model keys as that run."
        )
    _copy(_under(actors, live), saved)

    notes = [
        f"{source} has no group {g!r}, so that starts afresh." for g in trained if g not in known
    ]
    critic = ("networks/critic.", "networks/state.", "networks/value_moments.")
    if _mismatch(_under(critic, live), _under(critic, saved)):
        return [*notes, f"{source} has no critic that fits this run, so the critic starts afresh."]
    _copy(_under(critic, live), saved)
    return notes


def _read_weights(path: Path) -> tuple[dict[str, Any], Tensors]:
    """A policy's description and all tensors. A run's checkpoint is preferred, for its critic."""
    if checkpoints.listed(path) and (checkpoint := checkpoints.newest(path)[0]):
        return checkpoint.policy, checkpoint.shared
    document, tensors = unpack(policy_file.locate(path))
    return document["policy"], tensors


def _under(prefixes: tuple[str, ...], tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if name.startswith(prefixes)}


def _mismatch(live: Tensors, saved: Tensors) -> str | None:
    """The first tensor that only one side has, or whose shapes differ."""
    for name in {**live, **saved}:
        here, there = (list(x[name].shape) if name in x else "missing" for x in (live, saved))
        if here != there:
            return f"{name} is {there} there and {here} here"
    return None


@torch.no_grad()
def _copy(live: Tensors, saved: Tensors) -> None:
    for name, tensor in live.items():
        tensor.copy_(saved[name])
