"""`env.reward=team` makes one team of all agents only as long as none of them are opponents."""

import torch

from mappo.algorithm.rollout import Rollout
from mappo.errors import UsageError
from mappo.groups import as_globs
from mappo.spec import EnvSpec
from mappo.system.ranks import Ranks
from mappo.training.build import RunParts

WATCHED_UPDATES = 100
LEAST_RATIO, DEVIATIONS = 4 / 3, 5  # by both, conflicts must outnumber those that chance gives
MOST_AGENTS = 64  # that are compared in pairs, spread evenly over the slots


def _refusal(spec: EnvSpec, evidence: str) -> UsageError:
    globs = as_globs(spec)
    if len(globs) == 1:
        (group,) = spec.groups.values()
        globs = {"one": [str(group.agents[0]), "..."], "other": [str(group.agents[-1]), "..."]}
    sides = ", ".join(f"{name}: [{', '.join(patterns)}]" for name, patterns in globs.items())
    return UsageError(
        f"env.reward=team would pay opponents the same reward: {evidence}. Name the teams, as in "
        f"'env.teams={{{sides}}}'. If all are meant to share, say so with "
        "'env.teams={all: [\"*\"]}'."
    )


class RivalCheck:
    """Two agents are opponents if one loses when the other gains, more often than by chance.

    A gain is a reward above zero and above the one before, so a steady cost or wage is neither.
    """

    def __init__(self, spec: EnvSpec, ranks: Ranks) -> None:
        self._spec, self._ranks, self._updates = spec, ranks, 0
        agents = [agent for group in spec.groups.values() for agent in group.agents]
        self._stride = -(-len(agents) // MOST_AGENTS)
        self._agents = agents[:: self._stride]
        # For each pair: how often one gained as the other lost, and how often chance would.
        self._counts = torch.zeros(2, len(self._agents), len(self._agents), dtype=torch.float64)

    def watch(self, rollout: Rollout) -> None:
        """Before the update, and before any shaping."""
        self._updates += 1
        if self._updates > WATCHED_UPDATES or len(rollout.done) < 2:
            return
        rewards = torch.cat([rollout.outcomes[name].reward for name in self._spec.groups], 2)
        rewards = rewards[..., :: self._stride]  # [T, B, agents]
        sign, change = rewards[1:].sign(), rewards.diff(dim=0).sign()
        moves = torch.where(sign == change, sign, 0).flatten(0, 1).double()  # 1 gains, -1 loses
        gains, losses = moves.clamp(min=0), -moves.clamp(max=0)
        conflicts = gains.T @ losses
        by_chance = gains.sum(0).outer(losses.sum(0)) / len(moves)
        counts = torch.stack([conflicts + conflicts.T, by_chance + by_chance.T])
        self._counts += self._ranks.sum(counts).cpu()
        conflicts, by_chance = self._counts
        unlikely = conflicts - by_chance > DEVIATIONS * conflicts.sqrt()
        opposed = unlikely & (conflicts > LEAST_RATIO * by_chance)
        for one, other in opposed.nonzero()[:1].tolist():
            names = f"{self._agents[one]!r} and {self._agents[other]!r}"
            raise _refusal(self._spec, f"of {names}, one loses when the other gains")


def rival_check(parts: RunParts, ranks: Ranks) -> RivalCheck | None:
    """For a new run in which all agents share their rewards because no teams were named."""
    keys, spec = parts.plan.config.env, parts.plan.spec
    if keys.reward != "team" or keys.teams:
        return None
    if parts.source.zero_sum:
        raise _refusal(spec, "the rewards sum to zero, so everyone would get 0")
    return RivalCheck(spec, ranks)
