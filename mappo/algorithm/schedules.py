"""The settings that change as training goes on."""

from dataclasses import dataclass, field
from math import cos, pi

from torch import Tensor

from mappo.config.keys import Config, PPOConfig
from mappo.models.replayable import replayable

ENTROPY = 0.01
ENTROPY_WITH_TURNS = 0.05  # with less, self-play settles on a few lines and forgets the others


@replayable
@dataclass(frozen=True)
class Rates:
    lr: float | Tensor
    critic_lr: float | Tensor
    entropy: float | Tensor
    groups: dict[str, "Rates"] = field(default_factory=dict)  # of those with ppo keys of their own

    def of(self, group: str) -> "Rates":
        return self.groups.get(group, self)


def progress(config: Config, env_steps: int, seconds: float) -> float:
    """The share of the horizon that a run has behind it, by whichever limit it is nearer to."""
    by_steps = env_steps / (config.schedule_steps or config.steps)
    return max(by_steps, seconds / config.max_seconds) if config.max_seconds else by_steps


def scheduled(config: PPOConfig, progress: float) -> Rates:
    """The rates at a share of the horizon. Past 1 they hold their last values."""
    progress = min(progress, 1.0)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + cos(pi * progress)) / 2}
    share = config.lr_final + (1 - config.lr_final) * left[config.lr_schedule]
    first = ENTROPY if config.entropy == "auto" else config.entropy
    final = first if config.entropy_final is None else config.entropy_final
    entropy = first + (final - first) * progress
    return Rates(config.lr * share, (config.critic_lr or config.lr) * share, entropy)
