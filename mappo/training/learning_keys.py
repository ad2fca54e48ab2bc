"""The discount, GAE's lambda and the exploration that `auto` stands for on one task."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from statistics import mean
from typing import Any

from mappo.config.keys import PPOConfig, for_group, own_keys
from mappo.inference.players import Setup
from mappo.models.networks import Networks
from mappo.training.episode_facts import EpisodeFacts, measure_episodes
from mappo.training.plan import Plan

GAMMA, LEAST_GAMMA, GAMMA_FOR_LATE_END = 0.99, 0.9, 0.997
LATE_END = 60  # decisions
TRACES_PER_HORIZON, LEAST_LAMBDA = 5, 0.8
LAMBDA, LAMBDA_OF_LONG_RUN, LONG_RUN = 0.98, 0.9, 500_000  # whose critic can be trusted more
LEAST_ENTROPY, ENTROPY = 0.025, 0.05  # for the shortest runs, and from `LONG_RUN` on
BOX_ENTROPY, ZERO_SUM_ENTROPY = 0.005, 0.2
FINAL_ENTROPY_WITH_TURNS = 0.1  # with less, self-play forgets the lines that it has left
MAGNET, MAGNET_EVERY, EVERY_FOR_OWN_MAGNET = 1.5, 4, 40

Chosen = dict[str, tuple[Any, str]]  # by key, a value and the reason for it
Facts = Callable[[], EpisodeFacts]  # which are measured only if a key needs them


def with_learning_keys(plan: Plan, networks: Networks, setup: Setup) -> Plan:
    """The common keys suit the first trained group. Another gets those that differ for it."""
    config, facts = plan.config, cache(lambda: measure_episodes(networks, setup, plan.envs))
    steps = config.schedule_steps or config.steps

    def is_zero_sum() -> bool:
        agents = sum(len(group.agents) for group in plan.spec.groups.values())
        plays_itself, known = agents > 1 and not config.fixed, setup.source.zero_sum
        return plays_itself and (facts().zero_sum if known is None else known)

    def choose(keys: PPOConfig, group: str) -> Chosen:
        has_box = bool(networks.players[group].codec.means)
        zero_sum = keys.entropy == "auto" and is_zero_sum()
        weights = _entropy(keys, steps, has_box, zero_sum, setup.source.turn_based)
        weights |= _magnet(keys, zero_sum and not config.league.past)
        chosen = _horizon(keys, steps, facts) | weights
        return {key: x for key, x in chosen.items() if getattr(keys, key) == "auto"}

    common = choose(config.ppo, networks.trained[0])
    chosen = {f"ppo.{key}": x for key, x in common.items()}
    for group in networks.trained:
        own = own_keys(config, group, "ppo")
        for key, (value, why) in choose(for_group(config, group).ppo, group).items():
            if key in own or value != common[key][0]:
                chosen[f"per_group.{group}.ppo.{key}"] = value, why
    config = config.replace({key: value for key, (value, _) in chosen.items()})
    return replace(plan, config=config, reasons=plan.reasons | {k: x[1] for k, x in chosen.items()})


def discount_for(facts: EpisodeFacts) -> tuple[float, str]:
    """The horizon, 1 / (1 - gamma), is about as far as the rewards that count can lie ahead.

    Under a time limit that is half an episode on average. A longer horizon would rest on the
    critic's guesses of steps that nobody plays. An ending of the task's own often pays its outcome.
    """
    if len(facts.cut) > len(facts.ended):
        limit = max(*facts.cut, 1)
        gamma = min(max(round(1 - 2 / limit, 3), LEAST_GAMMA), GAMMA)
        return gamma, f"a time limit cuts episodes after {limit} decisions"
    if not facts.ended:
        return GAMMA, "no episode was seen to end"
    length = mean(facts.ended)
    gamma = GAMMA_FOR_LATE_END if length >= LATE_END else GAMMA
    return gamma, f"random episodes end after about {length:.0f} decisions"


def _horizon(keys: PPOConfig, steps: int, facts: Facts) -> Chosen:
    chosen: Chosen = {}
    gamma = keys.gamma
    if gamma == "auto":
        gamma, _ = chosen["gamma"] = discount_for(facts())
    if keys.gae_lambda == "auto":
        suited = max(round(1 - TRACES_PER_HORIZON * (1 - gamma), 3), LEAST_LAMBDA)
        value = min(suited, LAMBDA_OF_LONG_RUN if steps >= LONG_RUN else LAMBDA)
        chosen["gae_lambda"] = value, "lower for a lower gamma, and in a long run"
    return chosen


def _entropy(keys: PPOConfig, steps: int, has_box: bool, zero_sum: bool, turns: bool) -> Chosen:
    """The bonus explores early and then fades. A weight that the user has set holds."""
    weight = round(ENTROPY * (steps / LONG_RUN) ** 0.25, 3)
    first = min(max(weight, LEAST_ENTROPY), ENTROPY), "more where the run has time to explore"
    final: tuple[float | None, str] = 0.0, "so that no bonus bends the final policy"
    if has_box:
        first = BOX_ENTROPY, "a Box action needs little to stay wide"
    elif zero_sum:
        first = ZERO_SUM_ENTROPY, "the rewards sum to zero, so self-play must explore widely"
        if turns:
            final = FINAL_ENTROPY_WITH_TURNS, "an opponent may take a turn that self-play has left"
    if keys.entropy != "auto":
        final = None, "the first weight was given, so it holds"
    return {"entropy": first, "entropy_final": final}


def _magnet(keys: PPOConfig, may_circle: bool) -> Chosen:
    """Where self-play may go in circles, a magnet grows as the entropy bonus falls."""
    if may_circle and keys.magnet == "auto":
        return {
            "magnet": (0.0, "the entropy bonus damps self-play at first"),
            "magnet_final": (MAGNET, "the rewards sum to zero, so self-play could go in circles"),
            "magnet_every": (MAGNET_EVERY, "a strong magnet must follow the actor closely"),
        }
    why = "a magnet grows only in zero-sum self-play, with no league and no weight given"
    return {
        "magnet": (0.0, why),
        "magnet_final": (None, why),
        "magnet_every": (EVERY_FOR_OWN_MAGNET, "it suits a magnet that holds its weight"),
    }
