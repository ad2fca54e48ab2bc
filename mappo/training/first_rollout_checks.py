"""Signs, in an environment's first episodes, that it is not read as its author meant."""

from collections.abc import Iterable

from mappo.adapters.source import EnvSource
from mappo.algorithm.rollout import Rollout
from mappo.config.keys import Config, EnvConfig
from mappo.errors import listing
from mappo.spec import EnvSpec
from mappo.system.ranks import Ranks
from mappo.training.zero_sum import FirstRewards, needs_advice

ENOUGH_EPISODES = 20
ENOUGH_STEPS = 2000  # of each environment, where episodes are long


class FirstRolloutChecks:
    def __init__(self, config: Config, spec: EnvSpec, source: EnvSource, ranks: Ranks) -> None:
        unsure = needs_advice(config, source.turn_based) and not source.zero_sum
        rewards = FirstRewards(watching=unsure and not ranks.rank)
        self._checks = (EarlySigns(spec.groups, source, config.env), rewards)

    def watch(self, rollout: Rollout) -> list[str]:
        """What the user should be told."""
        return [note for check in self._checks for note in check.watch(rollout)]


class EarlySigns:
    def __init__(self, groups: Iterable[str], source: EnvSource, config: EnvConfig) -> None:
        # A tensor task states its endings in our own terms, so they cannot have been misread.
        self._may_be_brief = source.api == "tensor task" or config.time_limit == "terminal"
        self._idle = list(groups)  # those that have not acted yet
        self._steps = self._episodes = 0
        self._watching = True

    def add(self, steps: int, episodes: int, acted: Iterable[str]) -> None:
        """Count some more steps, the episodes that they ended, and the groups that acted."""
        self._steps, self._episodes = self._steps + steps, self._episodes + episodes
        acted = set(acted)
        self._idle = [name for name in self._idle if name not in acted]

    def watch(self, rollout: Rollout) -> list[str]:
        """Count a rollout. Gives the `doubts` once, when enough has been seen, and then rests."""
        if not self._watching:
            return []
        acted = [name for name in self._idle if rollout.inputs.groups[name].acting.any()]
        self.add(rollout.done.numel(), int(rollout.done.sum()), acted)
        envs = rollout.done.shape[1]
        enough = self._episodes >= max(ENOUGH_EPISODES, envs) or self._steps >= ENOUGH_STEPS * envs
        self._watching = not enough and bool(self._idle or self._steps == self._episodes)
        return self.doubts() if enough else []

    def doubts(self) -> list[str]:
        found = []
        if self._steps == self._episodes > 1 and not self._may_be_brief:
            found.append(
                f"All {self._episodes:,} episodes so far lasted one step. Look at the flags that "
                "step() returns and, in PettingZoo, at `agents`. If the game has only one move, "
                "say so with env.time_limit=terminal."
            )
        if self._idle and self._steps:
            names = f"Group{'s' * (len(self._idle) > 1)} {listing(self._idle)}"
            found.append(
                f"{names} never acted in {self._steps:,} steps and {self._episodes:,} whole "
                "episodes, and cannot learn without that. Unless those agents come late, check "
                "that the observations use the same ids as possible_agents."
            )
        return found
