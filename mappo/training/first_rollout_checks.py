"""The first rollouts as a trace, for the checks that need more steps than the probe takes."""

from mappo.adapters.batched.tasks import acting_agents
from mappo.adapters.checks import traces
from mappo.adapters.probe import Step, Trace
from mappo.adapters.source import EnvSource
from mappo.algorithm.rollout import Rollout
from mappo.config.keys import Config
from mappo.spec import EnvSpec

ENOUGH_EPISODES = 20
ENOUGH_STEPS = 2000  # of each environment, where episodes are long


class FirstRolloutChecks:
    def __init__(self, config: Config, spec: EnvSpec, source: EnvSource) -> None:
        self._spec, self._trace = spec, Trace()
        self._may_misread = source.translated and config.env.time_limit != "terminal"
        self._watches_episodes = True

    def watch(self, rollout: Rollout) -> list[str]:
        """What the user should be told. Each check speaks once, and then rests."""
        if not self._watches_episodes:
            return []
        self._trace.steps.append(self._as_step(rollout))
        return self._episode_doubts(envs=rollout.done.shape[1])

    def _episode_doubts(self, envs: int) -> list[str]:
        trace = self._trace
        doubts = traces.brief_episode_doubts(trace) if self._may_misread else []
        doubts += traces.idle_group_doubts(trace, self._spec)
        many_episodes = trace.episodes >= max(ENOUGH_EPISODES, envs)
        enough = many_episodes or trace.step_count >= ENOUGH_STEPS * envs
        self._watches_episodes = bool(doubts) and not enough
        return doubts if enough else []

    def _as_step(self, rollout: Rollout) -> Step:
        groups = rollout.inputs.groups
        acted = [
            x for k, g in self._spec.groups.items() for x in acting_agents(g, groups[k].acting)
        ]
        return Step([], acted, ended=int(rollout.done.sum()), count=rollout.done.numel())
