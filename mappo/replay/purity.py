"""Which models a tape may stand in for: those known to do nothing but arithmetic."""

from collections.abc import Hashable, Iterable

import torch
from torch import nn
from torch.nn.modules import module as every_module

_STOCK = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.LayerNorm, nn.GRUCell, nn.LSTMCell),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    nn.Conv2d,
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def fingerprint(models: Iterable[nn.Module]) -> list[Hashable] | None:
    """What a recording depends on, or None if these models must have their Python run."""
    if torch.is_anomaly_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    if any(getattr(every_module, f"_global{hooks}") for hooks in _HOOKS):
        return None
    marks: list[Hashable] = []
    waiting = list(models)
    while waiting:
        module = waiting.pop()
        kind, own = type(module), vars(module)
        ours = kind.__module__.startswith("mappo.models.")
        if not (ours or kind in _STOCK) or "forward" in own or any(own[x] for x in _HOOKS):
            return None
        marks += (module, *filter(_is_setting, own.values()))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                if tensor._backward_hooks:
                    return None
                marks += (tensor.data_ptr(), tensor.requires_grad)
        waiting += [child for child in module._modules.values() if child is not None]
    return marks


def _is_setting(x: object) -> bool:
    return type(x) in (bool, int, float, str) or (type(x) is tuple and all(map(_is_setting, x)))
