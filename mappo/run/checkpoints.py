"""Checkpoints: the state at an update's boundary, the newest few and the best."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from mappo.errors import MappoWarning, UsageError
from mappo.run.atomic import write_atomically, writing
from mappo.run.experiment import Experiment
from mappo.run.files import DamagedFile, checksum, pack, unpack
from mappo.run.plain_state import PlainState
from mappo.run.policy_file import POLICY, SavedPolicy, actor_prefix
from mappo.run.signatures import is_signed, sign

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
        per_episode = ("return/", "episode_length/", "final/")
        ended = {k: x for k, x in metrics.items() if k.startswith(per_episode)}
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
    experiment: Experiment | None = None  # formats 1 and 2 have none
    # Each rank's, by name. None stands for a state that could not be stored.
    callbacks: list[dict[str, PlainState | None]] = field(default_factory=list)
    frozen: dict[str, bool] = field(default_factory=dict)  # where code has overruled the config
    signed: bool = True  # whether this user wrote it

    def env_calls(self) -> list[str]:
        """What a resume would do to the environments."""
        states = filter(None, (states.get("(environments)") for states in self.callbacks))
        return sorted(
            {f"trainer.envs.{x[0]}({x[1]!r:.80})" for state in states for x in state.tree}
        )

    def to_bytes(self) -> bytes:
        tensors = dict(self.shared)
        for rank, state in enumerate(self.episodes):
            tensors |= _under(f"rank{rank}/", state)
        for rank, states in enumerate(self.callbacks):
            for name, x in states.items():
                tensors |= _under(
                    f"callbacks/{rank}/{name}/", dict(enumerate(x.tensors if x else ()))
                )
        run = {
            "counters": asdict(self.counters),
            "ranks": len(self.episodes),
            "device": self.device,
            "changed_layers": self.changed_layers,
            "frozen": self.frozen,
            "callbacks": [
                {k: x and [x.tree, len(x.tensors)] for k, x in each.items()}
                for each in self.callbacks
            ],
        }
        if self.experiment:
            opponents = self.experiment.opponents
            descriptions = {name: x.description for name, x in opponents.items()}
            run["experiment"] = vars(self.experiment) | {"opponents": descriptions}
            for name, opponent in opponents.items():
                tensors |= _under(f"fixed/{name}/", opponent.tensors)
        run["signature"] = sign([run["callbacks"], checksum("", _of_callbacks(tensors))])
        return pack({"policy": self.policy, "checkpoint": run}, tensors)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        document, tensors = unpack(path)
        if "checkpoint" not in document:
            raise UsageError(f"{path} is a policy, not a checkpoint.")
        run = document["checkpoint"]
        content = [run.get("callbacks"), checksum("", _of_callbacks(tensors))]
        signed = is_signed(content, run.get("signature"))
        episodes = [_take(f"rank{rank}/", tensors) for rank in range(run["ranks"])]
        callbacks: list[dict[str, PlainState | None]] = []
        for rank, states in enumerate(run.get("callbacks", [])):
            callbacks.append(dict.fromkeys(states))
            for name, (tree, count) in ((k, x) for k, x in states.items() if x):
                own = (tensors.pop(f"callbacks/{rank}/{name}/{i}") for i in range(count))
                callbacks[rank][name] = PlainState(tree, tuple(own))
        if experiment := run.get("experiment"):
            opponents = {
                name: SavedPolicy(x, _take(f"fixed/{name}/", tensors), path, path.parent.parent)
                for name, x in experiment["opponents"].items()
            }
            experiment = Experiment(**experiment | {"opponents": opponents})
        counters, changed = Counters(**run["counters"]), run.get("changed_layers", {})
        parts = (tensors, episodes, run["device"], changed, experiment, callbacks)
        return cls(counters, document["policy"], *parts, run.get("frozen", {}), signed)


def save(run: Path, checkpoint: Checkpoint, keep: int, best: Checkpoint | None) -> None:
    """Also writes the run's policy, which is the checkpoint's actors."""
    with writing(run / FOLDER):
        (run / FOLDER).mkdir(exist_ok=True)
    data = checkpoint.to_bytes()
    if best:
        write_atomically(run / FOLDER / BEST, data if best is checkpoint else best.to_bytes())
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


def newest_experiment(run: Path) -> Experiment | None:
    for path in listed(run):
        with suppress(DamagedFile):
            return Checkpoint.read(path).experiment
    return None


def listed(run: Path) -> list[Path]:
    """The checkpoints, newest first, and then the best."""
    return [*_by_age(run), *(run / FOLDER).glob(BEST)]


def saved_steps(run: Path) -> int:
    """The steps of the newest checkpoint, by its name."""
    return next((int(path.stem.removeprefix("step-")) for path in _by_age(run)), 0)


def has_best(run: Path) -> bool:
    with suppress(DamagedFile):
        return bool(unpack(run / FOLDER / BEST))
    return False


def _of_callbacks(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.cpu() for name, x in tensors.items() if name.startswith("callbacks/")}


def _under(prefix: str, tensors: Mapping[Any, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}{name}": x for name, x in tensors.items()}


def _take(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): tensors.pop(k) for k in list(tensors) if k.startswith(prefix)}


def _by_age(run: Path) -> list[Path]:
    return sorted((run / FOLDER).glob(f"step-{'[0-9]' * 12}.safetensors"), reverse=True)
