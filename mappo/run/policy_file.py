"""What a file holds of a policy. A checkpoint holds the same, so it opens as a policy too."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mappo.config.keys import ModelKeys
from mappo.errors import UsageError
from mappo.imports import load_object
from mappo.models.networks import OwnModels, build_policy
from mappo.models.players import GroupPolicy
from mappo.run.description import group_from_json, group_to_json

POLICY = "policy.safetensors"


def locate(path: str | os.PathLike[str]) -> Path:
    """The file itself, or a run folder's policy."""
    found = Path(path).expanduser()
    if found.is_dir() and not (found / POLICY).is_file():
        raise UsageError(f"{found} holds no {POLICY}. Give the folder of a run that has saved one.")
    if not found.exists():
        raise UsageError(f"There is no {found}. Give a run folder, a policy or a checkpoint.")
    return found / POLICY if found.is_dir() else found


def describe(policies: Mapping[str, GroupPolicy], code: Mapping[str, str]) -> dict[str, Any]:
    """`code` names the user's own encoder and actor."""
    keys = next(iter(policies.values())).keys
    return {
        "groups": {name: group_to_json(policy.group) for name, policy in policies.items()},
        "model": keys.model_dump(exclude={"encoder", "actor", "critic"}),
        "code": dict(code),
    }


def weights(policies: Mapping[str, GroupPolicy]) -> dict[str, Tensor]:
    return {
        _prefix(name) + key: value
        for name, policy in policies.items()
        for key, value in policy.state_dict().items()
    }


def rebuild(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], own: OwnModels, trust: bool
) -> dict[str, GroupPolicy]:
    makers = {}
    for role, name in description["code"].items():
        makers[role] = getattr(own, role)
        if makers[role] is None and not trust:
            raise UsageError(
                f"This policy has its own {role}, {name!r}, and loading that would run its code. "
                f"Pass the class as {role}=, or, if you trust the file, trust=True (on the command "
                "line --trust, or the key trust=true for a fixed group)."
            )
        if makers[role] is None:
            try:
                makers[role] = load_object(name)
            except UsageError as error:
                raise UsageError(f"{error} Or pass the policy's {role} as {role}=.") from None
    keys, policies = ModelKeys(**description["model"]), {}
    for name, group in description["groups"].items():
        with torch.random.fork_rng(devices=[]):  # first weights, drawn only to be overwritten
            policies[name] = build_policy(group_from_json(group), keys, OwnModels(**makers))
        prefix = _prefix(name)
        mine = {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}
        try:
            policies[name].load_state_dict(mine)
        except RuntimeError as error:
            raise UsageError(
                f"The saved weights of group {name!r} do not fit the model. Load it with the model "
                f"that it was trained with. {error}"
            ) from None
    return policies


def _prefix(group: str) -> str:
    return f"networks/players.{group}."
