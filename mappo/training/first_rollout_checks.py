"""The first rollouts as a trace, for the checks that need more steps than the probe takes."""

import torch

from mappo.adapters.batched.tasks import acting_agents
from mappo.adapters.checks import traces
from mappo.adapters.probe import Step, Trace
from mappo.adapters.source import EnvSource
from mappo.algorithm.rollout import Rollout
from mappo.config.keys import Config
from mappo.spec import EnvSpec
from mappo.system.ranks import Ranks
from mappo.training.zero_sum import ADVICE, needs_advice

ENOUGH_EPISODES = 20
ENOUGH_STEPS = 2000  # of each environment, where episodes are long


class FirstRolloutChecks:
    def __init__(self, config: Config, spec: EnvSpec, source: EnvSource, ranks: Ranks) -> None:
        self._spec, self._trace = spec, Trace()
        self._may_misread = source.translated and config.env.time_limit != "terminal"
        self._watches_episodes = True
        # A game may pay too late for the banner to know that it is zero-sum.
        unsure = needs_advice(config, source.turn_based) and not source.zero_sum
        self._watches_rewards = unsure and not ranks.rank

    def watch(self, rollout: Rollout) -> list[str]:
        """What the user should be told. Each check speaks once, and then rests."""
        if not (self._watches_episodes or self._watches_rewards):
            return []
        step, notes = self._as_step(rollout), []
        if self._watches_episodes:
            self._trace.steps.append(step)
            notes += self._episode_doubts(envs=rollout.done.shape[1])
        if self._watches_rewards and step.rewards:
            self._watches_rewards = False
            notes += [ADVICE] if traces.is_zero_sum(Trace([step])) else []
        return notes

    def _episode_doubts(self, envs: int) -> list[str]:
        trace = self._trace
        doubts = traces.brief_episode_doubts(trace) if self._may_misread else []
        doubts += traces.idle_group_doubts(trace, self._spec)
        many_episodes = trace.episodes >= max(ENOUGH_EPISODES, envs)
        enough = many_episodes or trace.step_count >= ENOUGH_STEPS * envs
        self._watches_episodes = bool(doubts) and not enough
        return doubts if enough else []

    def _as_step(self, rollout: Rollout) -> Step:
        groups, paid = rollout.inputs.groups, []
        if self._watches_rewards:
            rewards = torch.cat([x.reward for x in rollout.outcomes.values()], 2).flatten(0, 1)
            paid = rewards[rewards.any(1)].tolist()
        acted = [
            x for k, g in self._spec.groups.items() for x in acting_agents(g, groups[k].acting)
        ]
        return Step(paid, acted, ended=int(rollout.done.sum()), count=rollout.done.numel())
