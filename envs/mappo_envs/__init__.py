"""Batched tensor tasks. They use only the public protocol, as a task of your own would."""

from collections.abc import Callable

from mappo.spec import BatchedEnv
from mappo_envs.spread import Spread

TASKS: dict[str, Callable[..., BatchedEnv]] = {"spread": Spread}

__all__ = ["TASKS", "Spread"]
