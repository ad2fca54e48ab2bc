"""Copying a model that may hold on to its last activations."""

from copy import deepcopy
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


def copied(model: T) -> T:
    """`deepcopy`, which by itself refuses any tensor that is part of an autograd graph."""
    with _Detaching():
        return deepcopy(model)


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})
