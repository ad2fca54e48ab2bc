"""Whole episodes played by a policy, and the mean return of each group with its interval."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import ceil, sqrt
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from mappo.adapters import EnvSource
from mappo.algorithm.episodes import EpisodeLog
from mappo.errors import RunError
from mappo.models.players import Player
from mappo.policy import Policy
from mappo.spec import EnvSpec
from mappo.wrappers import regrouped

LONGEST_EPISODE = 100_000
MOST_FRAMES = 1000


@dataclass(frozen=True)
class Score:
    """One group's return per agent. `low` and `high` bound its mean with 95% confidence."""

    mean: float
    low: float | None  # None for a single episode
    high: float | None
    std: float | None
    length: float
    returns: list[float]  # per episode


class Match:
    """An environment and who plays each of its groups."""

    def __init__(
        self, source: EnvSource, spec: EnvSpec, fixed: Mapping[str, Player], device: torch.device
    ) -> None:
        self.source, self.spec, self.fixed, self.device = source, spec, fixed, device

    def scores(self, policy: Policy, episodes: int, sample: bool, seed: int) -> dict[str, Score]:
        """Each environment plays a number of episodes set beforehand.

        Taking the first ones to end would favour short episodes.
        """
        agents = sum(len(group.agents) for group in self.spec.groups.values())
        most = max(1, min(512 if self.source.batched else 16, 8192 // agents))
        envs = ceil(episodes / ceil(episodes / most))
        owed = torch.bincount(torch.arange(episodes) % envs).to(self.device)
        logs = {
            k: EpisodeLog(envs, len(g.agents), self.device) for k, g in self.spec.groups.items()
        }
        found: dict[str, list[list[float]]] = {name: [] for name in logs}
        running = torch.zeros_like(owed)
        with closing(self._play(policy, envs, sample, seed)) as steps:
            for _, live, step in steps:
                done = step.view.first
                for name, log in logs.items():
                    reward = step.outcomes[name].reward
                    reward = torch.where(live[name], reward, reward.nan_to_num(0, 0, 0))
                    ended = log.add(reward[None], live[name][None], done[None])
                    if done.any():
                        pairs = [ended.per_agent(x)[0] for x in (ended.returns, ended.lengths)]
                        found[name] += torch.stack(pairs, 1)[
                            ended.counted()[0] & (owed > 0)
                        ].tolist()
                owed -= done.long()
                running = (running + 1) * ~done
                if (owed <= 0).all():
                    break
                if running.max() >= LONGEST_EPISODE:
                    raise RunError(
                        f"An episode is still going after {LONGEST_EPISODE:,} steps. Give episodes "
                        "an end with env.max_steps."
                    )
        return {name: _score(np.array(rows)) for name, rows in found.items() if rows}

    def frames(self, policy: Policy, sample: bool, seed: int) -> Iterator[np.ndarray]:
        """One episode as pictures, up to `MOST_FRAMES` of them."""
        with closing(self._play(policy, 1, sample, seed, render=True)) as steps:
            for count, (frame, _, step) in enumerate(steps, 1):
                yield frame
                if step.view.first[0] or count == MOST_FRAMES:
                    return

    def _play(
        self, policy: Policy, envs: int, sample: bool, seed: int, render: bool = False
    ) -> Any:
        """For each step: the picture and the live masks before it, and its `TimeStep`."""
        generator = torch.Generator(self.device).manual_seed(seed)
        players: dict[str, Any] = {
            name: self.fixed.get(name) or policy.seating(group)
            for name, group in self.spec.groups.items()
        }
        recalls = {name: player.initial_recall(envs) for name, player in players.items()}
        opened: Callable[..., Any] = self.source.open
        with (
            _own_global_randomness(seed),
            closing(opened(envs, 0, state=False, render=render)) as raw,
        ):
            env = regrouped(raw, self.spec, self.device)
            view = env.reset(seed)
            while True:
                frame = raw.render() if render else None
                live = {name: slots.live.clone() for name, slots in view.groups.items()}
                with torch.no_grad():
                    moves = {
                        k: p.step(
                            view.groups[k],
                            recalls[k],
                            generator if sample or k in self.fixed else None,
                        )
                        for k, p in players.items()
                    }
                    step = env.step({name: move.action for name, move in moves.items()})
                recalls = {
                    k: move.recall.paid(step.outcomes[k].reward) for k, move in moves.items()
                }
                view = step.view
                yield frame, live, step


@contextmanager
def _own_global_randomness(seed: int) -> Iterator[None]:
    """Some environments draw from the global streams, where training's draws must not move."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _score(rows: np.ndarray) -> Score:
    returns, count = rows[:, 0], len(rows)
    mean, length = rows.mean(0).tolist()
    if count == 1:
        return Score(mean, None, None, None, length, returns.tolist())
    std = float(returns.std(ddof=1))
    margin = student_t(count - 1) * std / sqrt(count)
    return Score(mean, mean - margin, mean + margin, std, length, returns.tolist())


def student_t(freedom: int) -> float:
    """The 97.5% quantile of Student's t, to three decimals."""
    if freedom <= 4:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    z = NormalDist().inv_cdf(0.975)  # the Cornish-Fisher expansion around the normal quantile
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
