"""What a script does to a run outside its callbacks, as entries of the run's `in_code`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mappo.adapters.reach import Request
from mappo.algorithm.rollout import copied
from mappo.errors import listing
from mappo.models.networks import Networks
from mappo.run.checkpoints import Checkpoint
from mappo.run.in_code import argument_text
from mappo.run.record import MANUAL as BY_HAND
from mappo.training.loop import Loop
from mappo.training.restore import frozen_flags
from mappo.trees import named_leaves

AT_FIRST, LATER = "before the start", "between updates"


@dataclass(frozen=True)
class Models:
    """The networks as the trainer left them. A checkpoint has the same two fields."""

    shared: Mapping[str, Tensor]
    frozen: Mapping[str, bool]

    @classmethod
    def copy_of(cls, loop: Loop) -> "Models":
        return cls(copied(_tensors(loop.networks)), frozen_flags(loop))


def model_changes(loop: Loop, left: Models | Checkpoint) -> dict[str, Tensor]:
    """A flag for each entry. They stay on the device, to be read with an update's metrics."""
    device = loop.generator.device
    weights = _differ(_tensors(loop.networks), left.shared, device)
    frozen = torch.full((), frozen_flags(loop) != left.frozen, device=device)
    return {f"{BY_HAND}weights": weights, f"{BY_HAND}frozen": frozen}


def entries(flags: Mapping[str, Tensor | float], env_steps: int) -> dict[str, str]:
    return {key: LATER if env_steps else AT_FIRST for key, flag in flags.items() if flag}


def env_change(request: Request, env_steps: int, in_code: Mapping[str, str]) -> dict[str, str]:
    """A setting from before the start is known by its value. Later ones may follow the learning."""
    key = f"{BY_HAND}envs.{request.name}"
    value = argument_text(request.name, *request.args, **request.kwargs)
    if not env_steps:
        return {key: value or AT_FIRST}
    repeated = request.method == "set_attr" and in_code.get(key) == value  # as before a resume
    return {} if repeated else {key: LATER}


def script_notes(in_code: Mapping[str, str]) -> list[str]:
    """For a resumed run that trains to its end in one call, with no script between its updates."""
    if names := [key.removeprefix(BY_HAND) for key, text in in_code.items() if text == LATER]:
        return [
            f"This run's script changed {listing(names)} between updates. Those changes are kept, "
            "but no more will be made. To go on as before, resume the run in that script's loop."
        ]
    return []


def _differ(
    live: Mapping[str, Tensor], saved: Mapping[str, Tensor], device: torch.device
) -> Tensor:
    if any(name not in saved or saved[name].shape != x.shape for name, x in live.items()):
        return torch.full((), True, device=device)
    flags = []
    for kind in {(x.device, x.dtype) for x in live.values()}:
        names = [name for name, x in live.items() if (x.device, x.dtype) == kind]
        now, before = (torch.cat([x[name].flatten() for name in names]) for x in (live, saved))
        flags.append(((now != before.to(now)) & ~now.isnan()).any().to(device))
    return torch.stack(flags).any()


def _tensors(networks: Networks) -> dict[str, Tensor]:
    return named_leaves({"networks": networks.state_dict()})
