"""Copying a model that may hold on to its last activations."""

from copy import deepcopy
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mappo.models.changes import HOOKS

M = TypeVar("M", bound=nn.Module)


def copied(model: M) -> M:
    """`deepcopy`, which by itself refuses any tensor that is part of an autograd graph.

    A hook that is a method of something else, such as a callback, keeps its owner uncopied.
    """
    owners = [
        hook.__self__
        for module in model.modules()
        for name in HOOKS
        for hook in getattr(module, name, {}).values()
        if isinstance(hook, MethodType)
    ]
    with _Detaching():
        return deepcopy(model, {id(x): x for x in owners if not isinstance(x, nn.Module)})


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})
