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
from mappo.errors import MappoWarning, UsageError
from mappo.groups import as_globs, assign_groups, listing, single_out
from mappo.run import checkpoints
from mappo.run.folder import CONFIG, RECORD
from mappo.run.trust import require_trust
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


def read_changes(overrides: Iterable[str]) -> dict[str, Any]:
    changes = parse_overrides(overrides)
    for key in changes:
        if key.partition(".")[0] not in CHANGEABLE:
            raise UsageError(
                f"{key} cannot be set in an evaluation, which takes env.*, fixed.*, groups and "
                "device. Episodes, sampling, the seed and trust have options of their own."
            )
    return changes


def run_around(path: Path) -> Path | None:
    """The run that a folder is, or that a policy file or a checkpoint lies in."""
    folder = path if path.is_dir() else path.parent
    if folder.name == checkpoints.FOLDER and not path.is_dir():
        folder = folder.parent
    return folder if (folder / CONFIG).is_file() and (folder / RECORD).is_file() else None


def set_up(
    run: Path | None,
    trained: Mapping[str, GroupSpec],
    changes: Mapping[str, Any],
    env: Callable[..., Any] | None,
    trust: bool,
) -> EvaluationSetup:
    """The run's settings with the caller's changes. Without a run, the policy's own groups."""
    if run is None:
        stored = Config(groups=as_globs(EnvSpec(dict(trained))))
    else:
        stored = Config.load(run / CONFIG)
    own_fixed = {} if "fixed" in changes else stored.fixed
    kept = {name: how for name, how in own_fixed.items() if f"fixed.{name}" not in changes}
    if run is not None and not trust:
        # The models come from the policy file, which asks for trust itself.
        unused = ["model.encoder", "model.actor", "model.critic", *(["env.id"] if env else [])]
        unused += [f"fixed.{name}" for name in stored.fixed if name not in kept]
        require_trust(run, stored, [*changes, *unused])

    regrouped = any(key.partition(".")[0] == "groups" for key in changes)
    base = stored.replace({"device": "cpu", "fixed": {}}, {"groups": "auto"} if regrouped else {})
    config = base.replace(changes)
    if env is None and config.env.id is None:
        raise UsageError(
            "Nothing beside this policy names its environment. Add env.id=... (or env= in Python)."
        )
    device = resolve_device(config.device)
    source = open_source(config.env, env, device)
    spec = assign_groups(source.spec, config.groups if regrouped else "auto")
    with suppress(UsageError):  # the run's groups need not fit another environment
        spec = assign_groups(source.spec, config.groups)
    spec, fixed = _with_fixed(spec, kept, config.fixed)
    # The run's own trust, which was checked above, does not pass to runs that the caller names.
    trust = trust or (stored.trust and fixed.items() <= kept.items())
    return EvaluationSetup(None if env else config.env.id, source, spec, fixed, trust, device)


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
