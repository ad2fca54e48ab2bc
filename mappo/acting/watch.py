"""Whether modules are as they were, told in a few microseconds.

`replay.guards` decides what may be replayed, but its walk takes as long as several steps. So the
dicts that make up each module are copied once, and from then on only compared with their copies.
"""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_forward = attrgetter("__class__.forward")


class Watch:
    """A weight that is changed in place is no change, since a tape reads it where it lies."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._hooks = [getattr(every_module, "_global" + name) for name in _FORWARD_HOOKS]
        self._hooks += [getattr(x, name) for x in modules for name in _FORWARD_HOOKS]
        dicts: list[Any] = [vars(x) for x in modules]
        dicts += [x._modules for x in modules if x._modules or isinstance(x, nn.Sequential)]
        dicts += [x for module in modules for x in (module._parameters, module._buffers) if x]
        self._dicts, self._copies = dicts, [x.copy() for x in dicts]
        self._tensors = [x for d in dicts for x in d.values() if isinstance(x, Tensor)]
        self._memory = [x.detach() for x in self._tensors]  # so that no address is used again
        # Comparing a tensor with another raises, unless each holds one number.
        self._numbers = [
            (d, name, x)
            for d in dicts
            for name, x in d.items()
            if isinstance(x, Tensor) and x.numel() == 1
        ]
        self._facts = self._current_facts()

    def unchanged(self) -> bool:
        try:
            if any(self._hooks) or self._dicts != self._copies:
                return False
        except (RuntimeError, ValueError):  # an array or a tensor has been replaced
            return False
        for owner, name, number in self._numbers:
            if owner[name] is not number:
                return False
        return self._current_facts() == self._facts

    def _current_facts(self) -> list[Any]:
        """`weight.data = ...` moves a tensor's memory, and a class can get another `forward`."""
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.numel, self._tensors),
            *map(Tensor.is_contiguous, self._tensors),
            *map(_forward, self._modules),
        ]
