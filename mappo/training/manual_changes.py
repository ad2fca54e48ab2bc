"""What a script does to a run outside its callbacks, as entries of the run's `in_code`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mappo.adapters.reach import Request
from mappo.errors import listing
from mappo.run.checkpoints import Checkpoint
from mappo.run.in_code import argument_text
from mappo.run.record import MANUAL
from mappo.training.loop import Loop
from mappo.training.network_state import frozen_flags
from mappo.trees import named_leaves

AT_FIRST, LATER = "before the start", "between updates"


def model_changes(loop: Loop, left: Checkpoint) -> dict[str, str]:
    """Since the trainer left the networks to the script, which `train()` never does."""
    changed = {
        "weights": _differ(named_leaves({"networks": loop.networks.state_dict()}), left.shared),
        "frozen": frozen_flags(loop) != left.frozen,
    }
    when = LATER if loop.env_steps else AT_FIRST
    return {MANUAL + name: when for name, differs in changed.items() if differs}


def env_change(request: Request, env_steps: int, in_code: Mapping[str, str]) -> dict[str, str]:
    """A setting from before the start is known by its value. Later ones may follow the learning."""
    key, value = _first_entry(request)
    before = in_code.get(key)
    if before == value and (request.method == "set_attr" or not env_steps):  # as before a resume
        return {}
    kept = {_replaced_key(key, before): AT_FIRST} if before and before != LATER else {}
    return kept | {key: LATER if env_steps else value}


def was_made_at_first(request: Request, in_code: Mapping[str, str]) -> bool:
    """Whether the script made this same change before the run's start."""
    key, value = _first_entry(request)
    return in_code.get(key) == value or _replaced_key(key, value) in in_code


def script_notes(in_code: Mapping[str, str]) -> list[str]:
    """For a resumed run that trains to its end in one call, with no script between its updates."""
    if names := [key.removeprefix(MANUAL) for key, text in in_code.items() if text == LATER]:
        return [
            f"This run's script changed {listing(names)} between updates. Those changes are kept, "
            "but no more will be made. To go on as before, resume the run in that script's loop."
        ]
    return []


def _first_entry(request: Request) -> tuple[str, str]:
    value = argument_text(*request.args, **request.kwargs)
    return f"{MANUAL}envs.{request.name}", value or AT_FIRST


def _replaced_key(key: str, value: str) -> str:
    """For a change from before the start, once another of that name has followed it."""
    return key + ("()" if value == AT_FIRST else f"({value})")


def _differ(live: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> bool:
    """With one read from the device."""
    if any(name not in saved or saved[name].shape != x.shape for name, x in live.items()):
        return True
    flags = []
    for kind in {(x.device, x.dtype) for x in live.values()}:
        names = [name for name, x in live.items() if (x.device, x.dtype) == kind]
        now, before = (torch.cat([x[name].flatten() for name in names]) for x in (live, saved))
        flags.append(((now != before.to(now)) & ~now.isnan()).any())
    return bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())
