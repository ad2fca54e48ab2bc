"""What a saved policy is evaluated in: its run's environment, groups and fixed players."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mappo.adapters.source import EnvSource, open_source
from mappo.config import Config, parse_overrides
from mappo.config.keys import ModelConfig, revised
from mappo.config.roles import EVERY_ROLE
from mappo.errors import MappoWarning, UsageError, listing
from mappo.groups import as_globs, assign_groups, single_out
from mappo.inference.eval_config import for_evaluation, most_envs
from mappo.inference.players import fixed_players, held_keys, held_opponents
from mappo.models.players import Player
from mappo.run.record import RunRecord
from mappo.run.trust import allow_config
from mappo.spec import EnvSpec, GroupSpec
from mappo.system.devices import resolve_device

CHANGEABLE = ("env", "fixed", "groups", "device")
BY_THE_POLICY = "null"  # as a value under `fixed`


@dataclass(frozen=True)
class EvaluationSetup:
    env_id: str | None
    source: EnvSource
    spec: EnvSpec
    fixed: dict[str, str]  # by group; the policy plays for the others
    trust: bool  # whether a run named under `fixed` may import its model code
    device: torch.device
    players: dict[str, Player]  # of the fixed groups
    most_envs: int | None = None


def read_changes(overrides: Iterable[str]) -> dict[str, Any]:
    changes = parse_overrides(overrides)
    for key in changes:
        if key.partition(".")[0] not in CHANGEABLE:
            raise UsageError(
                f"{key} cannot be set in an evaluation, which takes env.*, fixed.*, groups and "
                "device. Episodes, sampling, the seed and trust have options of their own."
            )
    return changes


def run_config(run: Path) -> Config:
    """The run's config, with a warning of whatever has happened to its file."""
    record = RunRecord.read(run)
    others = [key for key in record.edits() if not key.startswith(CHANGEABLE)]
    for note in record.notes(EVERY_ROLE, but=others):
        warnings.warn(note, MappoWarning, stacklevel=3)
    return record.current_config()


def set_up(
    stored: Config | None,
    trained: Mapping[str, GroupSpec],
    changes: Mapping[str, Any],
    env: Callable[..., Any] | None,
    trust: bool,
) -> EvaluationSetup:
    """A run's settings with the caller's changes. Without a run, the policy's own groups."""
    stored = stored or Config(groups=as_globs(EnvSpec(dict(trained))))
    own_fixed = {} if "fixed" in changes else stored.fixed
    kept = {name: how for name, how in own_fixed.items() if f"fixed.{name}" not in changes}
    asked = Config().replace({k: x for k, x in changes.items() if k.startswith("fixed")}).fixed
    regrouped = any(key.partition(".")[0] == "groups" for key in changes)

    # The models come from the policy file, which asks for trust itself.
    unused: dict[str, Any] = {f"model.{role}": None for role in ("encoder", "actor", "critic")}
    unused |= {"per_group": {}, "callbacks": {}, "league.others": {}, "init_from": None}
    unused |= {"eval.env.kwargs": {}, "device": "cpu", "trust": trust}
    unused |= {"groups": "auto"} if regrouped else {}
    unused |= {"env.id": None} if env else {}
    config = revised(for_evaluation(stored), unused).replace(changes)
    if env is None and config.env.id is None:
        raise UsageError(
            "Nothing beside this policy names its environment. Add env.id=... (or env= in Python)."
        )
    device = resolve_device(config.device)
    held = held_opponents(config)
    with allow_config(config, unused=held_keys(held)):
        source = open_source(config.env, env, device)
        spec = assign_groups(source.spec, config.groups if regrouped else "auto")
        with suppress(UsageError):  # the run's groups need not fit another environment
            spec = assign_groups(source.spec, config.groups)
        spec, fixed = _with_fixed(spec, kept, asked)
        players = fixed_players(spec, fixed, ModelConfig(), device, trust, held)
    players = {name: player.to(device) for name, player in players.items()}
    return EvaluationSetup(
        None if env else config.env.id,
        source,
        spec,
        fixed,
        trust,
        device,
        players,
        most_envs(config),
    )


def _with_fixed(
    spec: EnvSpec, kept: Mapping[str, str], asked: Mapping[str, str]
) -> tuple[EnvSpec, dict[str, str]]:
    """Single out the agents that are named. What is said of an agent wins over its group's."""
    names = {*spec.groups, *(str(a) for group in spec.groups.values() for a in group.agents)}
    if absent := [name for name in kept if name not in names]:
        message = f"The run fixed {listing(absent)}, which this environment does not have."
        warnings.warn(message, MappoWarning, stacklevel=2)
    wanted = {name: how for name, how in kept.items() if name in names} | dict(asked)
    spec = single_out(spec, wanted)
    fixed = {k: how for k, how in wanted.items() if how.lower() != BY_THE_POLICY}
    return spec, {name: how for name, how in fixed.items() if name in spec.groups}
