"""The settings that change as training goes on."""

from dataclasses import dataclass, field
from math import cos, pi

from torch import Tensor

from mappo.config.keys import Config, PPOConfig, critic_lr_of, resolved
from mappo.models.replayable import replayable


@replayable
@dataclass(frozen=True)
class Rates:
    lr: float | Tensor
    critic_lr: float | Tensor
    entropy: float | Tensor
    magnet: float | Tensor = 0.0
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
    return Rates(
        lr=config.lr * share,
        critic_lr=critic_lr_of(config) * share,
        entropy=_between(resolved(config.entropy), resolved(config.entropy_final), progress),
        magnet=resolved(config.magnet) * (progress if resolved(config.magnet_grows) else 1),
    )


def _between(first: float, final: float | None, progress: float) -> float:
    return first if final is None else first + (final - first) * progress
