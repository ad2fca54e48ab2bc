"""Batched tensor tasks. They use only the public protocol, as a task of your own would."""

from collections.abc import Callable

from mappo.spec import BatchedEnv
from mappo_envs.foraging import Foraging
from mappo_envs.lockstep import Lockstep
from mappo_envs.navigation import Navigation
from mappo_envs.recall import Recall
from mappo_envs.reference import Reference
from mappo_envs.speaker_listener import SpeakerListener
from mappo_envs.spread import Spread
from mappo_envs.tag import Tag
from mappo_envs.warehouse import Warehouse

TASKS: dict[str, Callable[..., BatchedEnv]] = {
    "spread": Spread,
    "reference": Reference,
    "speaker_listener": SpeakerListener,
    "tag": Tag,
    "navigation": Navigation,
    "recall": Recall,
    "warehouse": Warehouse,
    "foraging": Foraging,
}

__all__ = [
    "TASKS",
    "Foraging",
    "Lockstep",
    "Navigation",
    "Recall",
    "Reference",
    "SpeakerListener",
    "Spread",
    "Tag",
    "Warehouse",
]
