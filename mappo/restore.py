"""Starting from what an earlier run saved: resuming it, or taking only its weights."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from mappo.config import Config
from mappo.errors import UsageError
from mappo.loop import Loop
from mappo.run import checkpoints, policy_file
from mappo.run.checkpoints import Checkpoint
from mappo.run.files import unpack

# Keys that say how long and where a run goes on, or where its code now lies; not what it learns.
CHANGEABLE = (
    *("steps", "device", "threads", "trust", "checkpoint.", "eval.", "fixed."),
    *("rollout.workers", "ppo.block_steps", "env.id", "env.timeout_seconds"),
    *("model.encoder", "model.actor", "model.critic"),
)


def resumed_config(stored: Config, changes: Mapping[str, object], run: Path) -> Config:
    for key, value in changes.items():
        if not f"{key}.".startswith(tuple(k.rstrip(".") + "." for k in CHANGEABLE)):
            if stored.replace({key: value}) == stored:
                continue
            allowed = ", ".join(k + "*" * k.endswith(".") for k in CHANGEABLE)
            raise UsageError(
                f"A resumed run cannot change {key}. Start a new run from its weights with "
                f"init_from={run}. It can change {allowed}."
            )
    kept = {"env.kwargs": stored.env.kwargs, "name": stored.name}  # a new env.id would drop them
    return stored.replace(changes).replace(kept)


@torch.no_grad()
def copy_into(live: Mapping[str, Tensor], saved: Mapping[str, Tensor], source: object) -> None:
    """Load in place, all or nothing."""
    for name, tensor in live.items():
        if name not in saved or saved[name].shape != tensor.shape:
            there = list(saved[name].shape) if name in saved else "missing"
            raise UsageError(
                f"{source} does not fit this run: {name} is {there} there and {list(tensor.shape)} "
                "here. Use the same spaces, groups and model keys as that run."
            )
    for name, tensor in live.items():
        tensor.copy_(saved[name])


def start(loop: Loop, checkpoint: Checkpoint | None, init_from: str | None) -> list[str]:
    """Bring a new loop to where its run stands. Returns what the user should be told."""
    if checkpoint is None:
        loop.prime()
        return (
            _warm_start(loop.shared_state(), loop.networks.trained, init_from) if init_from else []
        )
    live = loop.shared_state()
    if extra := sorted(checkpoint.shared.keys() - live.keys()):
        raise UsageError(
            f"The checkpoint has weights that this run lacks, such as {extra[0]}. A run that was "
            "given its models in code needs them again: Trainer.resume(run, encoder=...)."
        )
    copy_into(live, checkpoint.shared, "The checkpoint")
    ranks, device = loop.ranks, loop.generator.device.type
    if not loop.can_save_episodes:
        why = "This environment's state cannot be saved"
    elif (len(checkpoint.episodes), checkpoint.device) != (ranks.size, device):
        why = "The checkpoint is from another kind of device or number of ranks"
    elif not checkpoint.episodes[ranks.rank]:
        why = "The run stopped before this rank's state was gathered"
    else:
        loop.load_episode_state(checkpoint.episodes[ranks.rank])
        return []
    return [f"{why}, so its episodes restart. Weights, optimisers and schedules carry on."]


def _warm_start(live: Mapping[str, Tensor], trained: tuple[str, ...], source: str) -> list[str]:
    """Take the actors and normalisers of `source`, and its critic if that fits. Returns notes."""
    path = Path(source).expanduser()
    checkpoint = checkpoints.newest(path)[0] if any(path.glob(f"{checkpoints.FOLDER}/*")) else None
    saved = checkpoint.shared if checkpoint else unpack(policy_file.locate(path))[1]
    prefixes = {group: f"networks/players.{group}." for group in trained}
    known = {g: p for g, p in prefixes.items() if any(name.startswith(p) for name in saved)}
    wanted = tuple((known or prefixes).values())
    copy_into({k: x for k, x in live.items() if k.startswith(wanted)}, saved, f"init_from={source}")
    notes = [
        f"{source} has no group {g!r}, so that starts afresh." for g in trained if g not in known
    ]
    rest = {k: x for k, x in live.items() if k.startswith("networks/")}
    try:
        copy_into(rest, saved, source)
    except UsageError:
        notes.append(f"{source} has no critic that fits this run, so the critic starts afresh.")
    return notes
