"""Checkpoints: the state at an update's boundary, the newest few and the best."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from mappo.errors import MappoWarning, UsageError
from mappo.run.files import DamagedFile, pack, unpack, write_atomically, writing
from mappo.run.policy_file import POLICY, actor_prefix

FOLDER, BEST = "checkpoints", "best.safetensors"


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    best: float | None = None  # the score of the best checkpoint
    returns: dict[str, float] = field(default_factory=dict)  # the latest, until episodes end again

    def after(self, metrics: Mapping[str, float], env_steps: int, seconds: float) -> "Counters":
        """One update later."""
        ended = {k: x for k, x in metrics.items() if k.startswith(("return/", "episode_length/"))}
        returns = self.returns | ended
        return Counters(self.updates + 1, env_steps, self.seconds + seconds, self.best, returns)


@dataclass(frozen=True)
class Checkpoint:
    counters: Counters
    policy: dict[str, Any]  # its description
    shared: dict[str, Tensor]  # networks and optimisers
    episodes: list[dict[str, Tensor]]  # each rank's; empty where episodes cannot be saved
    device: str  # the kind, on which random streams depend
    changed_layers: dict[str, str]  # those that were changed after the models were built

    def to_bytes(self) -> bytes:
        tensors = dict(self.shared)
        for rank, state in enumerate(self.episodes):
            tensors |= {f"rank{rank}/{name}": x for name, x in state.items()}
        run = {
            "counters": asdict(self.counters),
            "ranks": len(self.episodes),
            "device": self.device,
            "changed_layers": self.changed_layers,
        }
        return pack({"policy": self.policy, "checkpoint": run}, tensors)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        document, tensors = unpack(path)
        if "checkpoint" not in document:
            raise UsageError(f"{path} is a policy, not a checkpoint.")
        run = document["checkpoint"]
        episodes = [
            {k.removeprefix(prefix): tensors.pop(k) for k in list(tensors) if k.startswith(prefix)}
            for prefix in (f"rank{rank}/" for rank in range(run["ranks"]))
        ]
        counters, changed = Counters(**run["counters"]), run.get("changed_layers", {})
        return cls(counters, document["policy"], tensors, episodes, run["device"], changed)


def save(run: Path, checkpoint: Checkpoint, keep: int, best: bool) -> None:
    """Also writes the run's policy, which is the checkpoint's actors."""
    with writing(run / FOLDER):
        (run / FOLDER).mkdir(exist_ok=True)
    data = checkpoint.to_bytes()
    if best:
        write_atomically(run / FOLDER / BEST, data)
    write_atomically(run / FOLDER / f"step-{checkpoint.counters.env_steps:012}.safetensors", data)
    prefixes = tuple(map(actor_prefix, checkpoint.policy["groups"]))
    actors = {name: x for name, x in checkpoint.shared.items() if name.startswith(prefixes)}
    write_atomically(run / POLICY, pack({"policy": checkpoint.policy}, actors))
    for old in _by_age(run)[keep:]:
        old.unlink(missing_ok=True)


def newest(run: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest whole checkpoint, and the damaged ones after it. None if none was ever written."""
    damaged: list[Path] = []
    for path in listed(run):
        try:
            return Checkpoint.read(path), damaged
        except DamagedFile as error:
            warnings.warn(f"{error} Trying the checkpoint before it.", MappoWarning, stacklevel=2)
            damaged.append(path)
    if damaged or (run / POLICY).exists():
        raise UsageError(
            f"{run} has no whole checkpoint to resume from. If its policy is whole, start a new "
            f"run from that with init_from={run / POLICY}."
        )
    return None, []


def listed(run: Path) -> list[Path]:
    """The checkpoints, newest first, and then the best."""
    return [*_by_age(run), *(run / FOLDER).glob(BEST)]


def saved_steps(run: Path) -> int:
    """The steps of the newest checkpoint, by its name."""
    return next((int(path.stem.removeprefix("step-")) for path in _by_age(run)), 0)


def _by_age(run: Path) -> list[Path]:
    return sorted((run / FOLDER).glob(f"step-{'[0-9]' * 12}.safetensors"), reverse=True)
