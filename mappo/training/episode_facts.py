"""How a task's episodes end, and whether its rewards cancel, as a few random episodes show."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from mappo.inference.match import Match
from mappo.inference.players import Setup
from mappo.inference.scorecard import PlayedStep
from mappo.models.networks import Networks
from mappo.spec import cancel_out
from mappo.training.random_steps import from_random_steps
from mappo.training.rollout_size import budget_of

SHORTEST_PLAY, LONGEST_PLAY = 100, 400  # steps of the one environment or batch that plays
# A run has this many steps for each one that is played. A batch's steps are cheaper.
RUN_STEPS_PER_STEP, RUN_STEPS_PER_BATCHED_STEP = 100, 10
ENOUGH_EPISODES, ENOUGH_PAYMENTS = 4, 64
OUTCOME_SHARE = 1 / 3  # of the size of an episode's rewards


@dataclass(frozen=True)
class EpisodeFacts:
    """A length counts the decisions of the agent that made the most.

    A time limit counts as an episode's own end if it is terminal, or pays much of the rewards.
    """

    cut: list[int]  # lengths of the episodes that met a time limit
    ended: list[int]  # and of those that came to their own end
    zero_sum: bool


def measure_episodes(networks: Networks, setup: Setup, envs: int) -> EpisodeFacts | None:
    """None if the run is too short to spare the steps, or the environment fails.

    A batch plays at the size of the rollout, `envs`, for which JAX has to compile it anyway.
    """
    config, envs = setup.config, envs if setup.source.batched else 1
    if budget_of(config) < SHORTEST_PLAY * RUN_STEPS_PER_STEP:
        return None
    cost = max(RUN_STEPS_PER_STEP, RUN_STEPS_PER_BATCHED_STEP * envs)
    steps = min(max(budget_of(config) // cost, SHORTEST_PLAY), LONGEST_PLAY)
    codecs = {name: networks.players[name].codec for name in networks.trained}
    is_terminal = config.env.time_limit == "terminal"

    def follow(played: Iterator[PlayedStep]) -> EpisodeFacts:
        return _follow(islice(played, steps), envs, is_terminal)

    return from_random_steps(follow, Match(setup), setup, codecs, envs)


def _follow(played: Iterator[PlayedStep], envs: int, is_terminal: bool) -> EpisodeFacts:
    cut, ended, paid = list[int](), list[int](), list[list[float]]()
    decisions, earned = torch.tensor(0), torch.zeros(envs)  # the first becomes [B, agents]
    for step in played:
        acting, truncated, rewards = (
            torch.cat(list(x.values()), 1).cpu() for x in (step.acting, step.truncated, step.reward)
        )
        finished, done, size = step.finished.cpu(), step.done.cpu(), rewards.abs().sum(1)
        decisions, earned = decisions + acting, earned + size
        is_cut = truncated.any(1) & (size <= OUTCOME_SHARE * earned) & (not is_terminal)
        cut += decisions.amax(1)[finished & is_cut].tolist()
        ended += decisions.amax(1)[finished & ~is_cut].tolist()
        decisions[done], earned[done] = 0, 0
        paid += rewards[size > 0][: ENOUGH_PAYMENTS - len(paid)].tolist()
        if len(cut) + len(ended) >= max(ENOUGH_EPISODES, envs):
            break
    return EpisodeFacts(cut, ended, cancel_out(paid))
