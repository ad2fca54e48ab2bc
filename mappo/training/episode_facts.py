"""How a task's episodes end, and whether its rewards cancel, as a few random episodes show."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import torch

from mappo.inference.match import Match
from mappo.inference.players import Setup
from mappo.inference.scorecard import PlayedStep
from mappo.models.networks import Networks
from mappo.spec import cancel_out
from mappo.training.random_steps import from_random_steps

FEWEST_STEPS, MOST_STEPS = 100, 400  # of the one environment or batch that plays
# A run has at least this many steps for each one that is played. A batch's steps are cheaper.
RUN_STEPS_PER_STEP, RUN_STEPS_PER_BATCHED_STEP = 100, 10
ENOUGH_EPISODES, ENOUGH_PAYMENTS = 4, 64


@dataclass(frozen=True)
class EpisodeFacts:
    """A length counts the decisions of the agent that made the most."""

    cut: list[int] = field(default_factory=list)  # lengths of the episodes that met a time limit
    ended: list[int] = field(default_factory=list)  # and of those that came to their own end
    zero_sum: bool = False


def measure_episodes(networks: Networks, setup: Setup, envs: int) -> EpisodeFacts:
    """A batch plays at the size of the rollout, `envs`, for which JAX has to compile it anyway."""
    config, envs = setup.config, envs if setup.source.batched else 1
    cost = max(RUN_STEPS_PER_STEP, RUN_STEPS_PER_BATCHED_STEP * envs)
    steps = min(MOST_STEPS, (config.schedule_steps or config.steps) // cost)
    if steps < FEWEST_STEPS:
        return EpisodeFacts()
    codecs = {name: networks.players[name].codec for name in networks.trained}
    found = from_random_steps(
        lambda played: _follow(islice(played, steps), envs), Match(setup), setup, codecs, envs
    )
    return found or EpisodeFacts()


def _follow(played: Iterator[PlayedStep], envs: int) -> EpisodeFacts:
    cut, ended, paid = list[int](), list[int](), list[list[float]]()
    decisions = torch.zeros((), dtype=torch.long)  # and then [B, agents]
    for step in played:
        acting, truncated, rewards = (
            torch.cat(list(x.values()), 1).cpu() for x in (step.acting, step.truncated, step.reward)
        )
        decisions = decisions + acting
        finished, at_limit, lengths = step.finished.cpu(), truncated.any(1), decisions.amax(1)
        cut += lengths[finished & at_limit].tolist()
        ended += lengths[finished & ~at_limit].tolist()
        decisions[step.done.cpu()] = 0
        paid += rewards[rewards.any(1)][: ENOUGH_PAYMENTS - len(paid)].tolist()
        if len(cut) + len(ended) >= max(ENOUGH_EPISODES, envs):
            break
    return EpisodeFacts(cut, ended, cancel_out(paid))
