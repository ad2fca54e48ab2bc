"""Which forward hooks change what a model computes. A file holds no hook, so it must name those.

Most hooks only watch. That is measured on the calls that they get anyway, while the model acts.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from mappo.trees import tree_items

Hooks = dict[int, Callable[..., Any]]  # by torch's number for each, which a copy keeps
_FORWARD = ("_forward_pre_hooks", "_forward_hooks")
_HAS_CHANGED: dict[int, bool] = {}  # of each hook that has been measured


def forward_hooks(model: nn.Module) -> Iterator[tuple[str, Hooks]]:
    """The hooks of each layer that has any, with its name. Torch's global ones are the model's."""
    for kind in _FORWARD:
        found = [(name, getattr(x, kind, None)) for name, x in model.named_modules()]
        found.append(("", getattr(every_module, "_global" + kind, None)))
        yield from ((name, hooks) for name, hooks in found if hooks)


def hooked_layers(model: nn.Module) -> dict[str, str]:
    """The layers with a hook that has changed their values, or that has not been measured yet."""
    return {
        hook_name(name): "missing"
        for name, hooks in forward_hooks(model)
        if any(_HAS_CHANGED.get(number, True) for number in hooks)
    }


def hook_name(layer: str) -> str:
    return f"a hook on {layer or 'the whole policy'}"


def with_hooks_measured(model: nn.Module, call: Callable[..., Any], *arguments: Any) -> Any:
    """`call(*arguments)`, in which each hook is seen to change values or to leave them alone."""
    entries = [(hooks, k, x) for _, hooks in forward_hooks(model) for k, x in hooks.items()]
    for hooks, number, hook in entries:
        if not _HAS_CHANGED.setdefault(number, False):
            hooks[number] = partial(_measured, number, hook)
    try:
        return call(*arguments)
    finally:
        for hooks, number, hook in entries:
            if number in hooks:  # it may have removed itself
                hooks[number] = hook


def _measured(number: int, hook: Callable[..., Any], layer: nn.Module, *given: Any) -> Any:
    """`given` ends with what the hook may replace: a layer's arguments, or its output."""
    before = [x.detach().clone() for x in _tensors(given)]
    result = hook(layer, *given)
    after = _tensors(given)
    same = result is None or any(_is_same(result, x) for x in (given[-1], given))
    kept = len(before) == len(after) and all(map(_is_equal, before, after))
    _HAS_CHANGED[number] |= not (same and kept)
    return result


def _tensors(tree: Any) -> list[Tensor]:
    return [x for _, x in tree_items(tree) if isinstance(x, Tensor)]


def _is_same(one: Any, other: Any) -> bool:
    return [id(x) for _, x in tree_items(one)] == [id(x) for _, x in tree_items(other)]


def _is_equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
