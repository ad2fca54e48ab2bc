"""Telling what a user has done to a model: hooks, classes of their own, and changed layers."""

from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.modules.lazy import LazyModuleMixin

from mappo.models.replayable import is_replayable, note_members

STOCK_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.GRUCell, nn.LSTMCell),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
}
note_members(*STOCK_LAYERS, nn.functional)
LAZY = "a lazy layer"  # which becomes another when it is first called
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    """Torch has no public way to ask, so where its private one is missing the answer is yes."""
    for name in HOOKS:
        if getattr(module, name, True) or getattr(every_module, "_global" + name, True):
            return True
    return False


def is_built_in(module: nn.Module) -> bool:
    """Whether calling it runs only our code, or that of one of torch's `STOCK_LAYERS`."""
    kind = type(module)
    known = kind in STOCK_LAYERS or is_replayable(kind)
    return known and "forward" not in vars(module) and not has_hooks(module)


def layer_list(model: nn.Module) -> dict[str, str]:
    """Each layer's class and settings, and each parameter, by its name."""
    layers = {name: _layer_text(x) for name, x in model.named_modules()}
    return layers | {name: "a parameter" for name, _ in model.named_parameters()}


def _layer_text(layer: nn.Module) -> str:
    if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():
        return LAZY
    own_forward = " with a replaced forward" if "forward" in vars(layer) else ""
    return f"{type(layer).__name__}({layer.extra_repr()}){own_forward}"


def built_alike(one: nn.Module, other: nn.Module) -> bool:
    """Whether the weights of one would make the other compute the same."""
    shapes = [[x.shape for x in model.state_dict().values()] for model in (one, other)]
    return shapes[0] == shapes[1] and layer_list(one) == layer_list(other)


def changed_layers(model: nn.Module, built: dict[str, str]) -> dict[str, str]:
    """How the model differs from its `layer_list` when it was built. A file does not rebuild it."""
    now = layer_list(model)
    names = (name for name in built | now if built.get(name) != now.get(name))
    return {k: now.get(k, "removed") for k in names if built.get(k) != LAZY}


def list_changes(changed: dict[str, str]) -> str:
    """The first few of `changed_layers`, for a message."""
    listed = ", ".join(f"{name} is {layer:.80}" for name, layer in list(changed.items())[:3])
    return f"{listed}, and more" if len(changed) > 3 else listed
