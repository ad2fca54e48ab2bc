"""Moving a trained policy and its tensors to any device, even one without float64, such as mps."""

import torch
from torch import Tensor

from mappo.models.bounds import Bounds
from mappo.models.normalizer import Normalizer
from mappo.models.players import GroupPolicy
from mappo.system.devices import has_float64


def move_policy(policy: GroupPolicy, device: str | torch.device) -> GroupPolicy:
    """`policy.to(device)`, except that our float64 buffers stay on the CPU if the device has none.

    Rounding them would change the statistics that a file holds, and the bounds of the actions.
    """
    if has_float64(device):
        return policy.to(device)
    kept = [
        (module, name, buffer.cpu())
        for module in policy.modules()
        if isinstance(module, Bounds | Normalizer)
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.dtype == torch.float64
    ]
    policy.float().to(device)
    for module, name, buffer in kept:
        setattr(module, name, buffer)
    return policy


def move_input(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`x.to(device, dtype)`, with float32 in place of a float64 that the device lacks."""
    dtype = dtype or x.dtype
    if has_float64(device):
        return x.to(device).to(dtype)
    return x.to(torch.float32 if dtype == torch.float64 else dtype).to(device)


def move_action(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, unless that would have to round it, perhaps to outside its space."""
    return x.to(device) if x.dtype != torch.float64 or has_float64(device) else x.cpu()
