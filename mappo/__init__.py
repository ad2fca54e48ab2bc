"""Multi-agent PPO in pure PyTorch.

The names load on first use, so that `mappo --help` and environment workers need not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mappo.algorithm.passes import ActorPass, CriticPass
    from mappo.callbacks import Callback
    from mappo.config import Config
    from mappo.errors import MappoError, MappoWarning, RunError, UsageError
    from mappo.inference.evaluation import Evaluation, Score, evaluate
    from mappo.inference.export import export_onnx
    from mappo.models.inputs import ActorSpec, CriticInputs, CriticSpec, Inputs
    from mappo.models.memory import Memory
    from mappo.policy import Policy
    from mappo.spaces import flatten
    from mappo.spec import BatchedEnv, EnvSpec, GroupSpec, Outcome, Slots, TimeStep, View
    from mappo.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "ActorPass",
    "ActorSpec",
    "BatchedEnv",
    "Callback",
    "Config",
    "CriticInputs",
    "CriticPass",
    "CriticSpec",
    "EnvSpec",
    "Evaluation",
    "GroupSpec",
    "Inputs",
    "MappoError",
    "MappoWarning",
    "Memory",
    "Outcome",
    "Policy",
    "RunError",
    "Score",
    "Slots",
    "TimeStep",
    "Trainer",
    "UsageError",
    "View",
    "evaluate",
    "export_onnx",
    "flatten",
]

_MODULES = {
    "algorithm.passes": ("ActorPass", "CriticPass"),
    "callbacks": ("Callback",),
    "config": ("Config",),
    "errors": ("MappoError", "MappoWarning", "RunError", "UsageError"),
    "inference.evaluation": ("Evaluation", "Score", "evaluate"),
    "inference.export": ("export_onnx",),
    "models.inputs": ("ActorSpec", "CriticInputs", "CriticSpec", "Inputs"),
    "models.memory": ("Memory",),
    "policy": ("Policy",),
    "spaces": ("flatten",),
    "spec": ("BatchedEnv", "EnvSpec", "GroupSpec", "Outcome", "Slots", "TimeStep", "View"),
    "trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"mappo.{module}"), name)
    raise AttributeError(f"module 'mappo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
