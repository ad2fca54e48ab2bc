"""Whole episodes played by a policy, each group's mean return, and the final metrics."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from math import ceil, isfinite, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mappo.algorithm.episodes import EpisodeLog, Episodes
from mappo.errors import RunError
from mappo.inference.eval_config import most_envs
from mappo.inference.players import Setup
from mappo.inference.seeded_envs import SeededEnvs, own_global_randomness
from mappo.inference.student import student_t
from mappo.models.players import Player
from mappo.models.random_player import RandomPlayer
from mappo.models.slot_mapping import SlotMapping
from mappo.policy import Policy

LONGEST_EPISODE = 100_000
MOST_FRAMES = 1000
Players = Mapping[str, Player | SlotMapping]  # by group


@dataclass(frozen=True)
class Score:
    """One group's return per agent, over the episodes of an evaluation."""

    mean: float
    """The mean over the episodes."""
    low: float | None
    """The lower end of the mean's 95% interval, or `None` for a single episode."""
    high: float | None
    """The upper end of that interval."""
    std: float | None
    """The standard deviation over the episodes, or `None` for a single one."""
    length: float
    """The mean number of steps for which an agent was live."""
    returns: list[float]
    """The return of each episode."""


@dataclass(frozen=True)
class _PlayedStep:
    frame: Any  # environment 0 before the step, if pictures are wanted
    live: dict[str, Tensor]  # [B, A] before the step
    first: dict[str, Tensor]  # [B, A] before the step
    reward: dict[str, Tensor]  # [B, A]
    done: Tensor  # [B]
    finished: Tensor  # [B] done, and not by a crash
    metrics: dict[str, Tensor]  # [B] each


class Match:
    """Plays any policy for the groups that a set-up has not fixed.

    It has environments and random streams of its own, so it cannot disturb a training.
    """

    def __init__(self, setup: Setup, keep_envs: bool = False) -> None:
        """With `keep_envs`, the environments last from one call to the next, until `close`."""
        self._most_envs, self._keep_envs = most_envs(setup.config), keep_envs
        self._source, self._spec, self._device = setup.source, setup.spec, setup.device
        self._fixed = {name: player.to(setup.device) for name, player in setup.players.items()}
        self._kept: dict[tuple[int, bool], SeededEnvs] = {}

    def players(self, policy: Policy) -> Players:
        """Who plays for each group. Raises if the policy does not fit one."""
        return {
            name: self._fixed[name] if name in self._fixed else policy.actor_for(group)
            for name, group in self._spec.groups.items()
        }

    def results(
        self, policy: Policy, episodes: int, sample: bool, seed: int
    ) -> tuple[dict[str, Score], dict[str, float]]:
        """Each group's score, and the mean of each metric at the episodes' last steps."""
        logs = self._logs(episodes)
        found: dict[str, list[list[float]]] = {name: [] for name in logs}
        final: dict[str, list[float]] = defaultdict(list)
        with closing(self._counted_steps(self.players(policy), episodes, sample, seed)) as steps:
            for played, counted in steps:
                for name, log in logs.items():
                    found[name] += _ended(log, played, name, counted)
                for name, values in played.metrics.items():
                    final[name] += values[counted & ~values.isnan()].tolist()
        if broken := [name for name, rows in found.items() if not np.isfinite(rows).all()]:
            raise RunError(f"The environment paid group {broken[0]!r} NaN or infinity. Fix it.")
        scores = {name: _score(np.array(rows)) for name, rows in found.items() if rows}
        means = {name: sum(values) / len(values) for name, values in final.items() if values}
        return scores, {name: mean for name, mean in means.items() if isfinite(mean)}

    def slot_returns(
        self, players: Players, episodes: int, sample: bool, seed: int
    ) -> dict[str, np.ndarray]:
        """By group `[2, episodes, A]`: each slot's return, and how many agents held that slot.

        Whoever plays, an episode's number stands for the same episode of the same environment.
        """
        logs, envs = self._logs(episodes), self._envs(episodes)
        found = {k: np.empty((2, episodes, len(g.agents))) for k, g in self._spec.groups.items()}
        number = np.arange(envs)  # of the episode that each environment is playing
        with closing(self._counted_steps(players, episodes, sample, seed)) as steps:
            for played, counted in steps:
                ended = counted.cpu().numpy()
                for name, log in logs.items():
                    totals = _logged(log, played, name)
                    both = torch.stack([totals.returns[0], totals.holders()[0].double()])
                    found[name][:, number[ended]] = both.cpu().numpy()[:, ended]
                number += envs * ended
        if not all(np.isfinite(x).all() for x in found.values()):
            raise RunError("The environment paid NaN or infinity. Fix it.")
        return found

    def frames(self, policy: Policy, sample: bool, seed: int) -> Generator[np.ndarray, None, None]:
        """One episode as pictures, up to `MOST_FRAMES` of them."""
        with closing(self._play(self.players(policy), 1, sample, seed, render=True)) as steps:
            for played in islice(steps, MOST_FRAMES):
                yield played.frame
                if played.done[0]:
                    return

    def close(self) -> None:
        """Let go of the environments. A later call opens them again."""
        while self._kept:
            self._kept.popitem()[1].close()

    def _envs(self, episodes: int) -> int:
        """The fewest environments that need no more rounds than the largest batch would."""
        agents = sum(len(group.agents) for group in self._spec.groups.values())
        most = 512 if self._source.batched else min(16, self._most_envs or 16)
        most = max(1, min(most, 8192 // agents))
        return ceil(episodes / ceil(episodes / most))

    def _logs(self, episodes: int) -> dict[str, EpisodeLog]:
        envs, groups = self._envs(episodes), self._spec.groups
        by_life = not self._source.batched and any(g.anonymous for g in groups.values())
        return {
            k: EpisodeLog(envs, len(g.agents), self._device, by_life) for k, g in groups.items()
        }

    def _counted_steps(
        self, players: Players, episodes: int, sample: bool, seed: int
    ) -> Generator[tuple[_PlayedStep, Tensor], None, None]:
        """The steps of that many episodes, each with the environments `[B]` where one of them ends.

        Each environment plays a number of episodes set beforehand. Taking the first ones to end
        would favour short episodes.
        """
        envs = self._envs(episodes)
        remaining = torch.bincount(torch.arange(episodes) % envs).to(self._device)
        age = torch.zeros_like(remaining)
        with closing(self._play(players, envs, sample, seed)) as steps:
            while (counting := remaining > 0).any():
                played = next(steps)
                yield played, counting & played.finished
                remaining -= played.finished.long()
                age = (age + 1) * (counting & ~played.done)
                if age.max() >= LONGEST_EPISODE:
                    raise RunError(
                        f"An episode is still going after {LONGEST_EPISODE:,} steps. Give episodes "
                        "an end with env.max_steps."
                    )

    def _play(
        self, players: Players, envs: int, sample: bool, seed: int, render: bool = False
    ) -> Generator[_PlayedStep, None, None]:
        # Three streams from one seed would repeat each other's numbers.
        own_seed, env_seed, global_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
        generator = torch.Generator(self._device).manual_seed(own_seed)
        draws = {name: generator if _samples(x, sample) else None for name, x in players.items()}
        with own_global_randomness(self._device), self._opened(envs, render) as opened:
            env, view = opened.start(env_seed, global_seed)
            states = {name: player.initial_state(envs) for name, player in players.items()}
            while True:
                frame = opened.render()
                live = {name: slots.live.clone() for name, slots in view.groups.items()}
                first = {name: slots.first.clone() for name, slots in view.groups.items()}
                with torch.no_grad():
                    by_group = {
                        name: player.step(view.groups[name], states[name], draws[name])
                        for name, player in players.items()
                    }
                    step = env.step({name: played.action for name, played in by_group.items()})
                reward = {name: outcome.reward for name, outcome in step.outcomes.items()}
                states = {
                    name: played.state.add_reward(reward[name]) for name, played in by_group.items()
                }
                view = step.view
                finished = view.first if step.abandoned is None else view.first & ~step.abandoned
                yield _PlayedStep(frame, live, first, reward, view.first, finished, step.metrics)

    @contextmanager
    def _opened(self, envs: int, render: bool) -> Iterator[SeededEnvs]:
        if (envs, render) not in self._kept:
            self._kept[envs, render] = SeededEnvs(
                self._source, self._spec, self._device, envs, render
            )
        try:
            yield self._kept[envs, render]
        finally:
            if not self._keep_envs:
                self.close()


def _samples(player: Player | SlotMapping, sample: bool) -> bool:
    """Whether a player draws its actions. Every evaluation, sweep and tournament asks here.

    All trained policies play by one rule, also those that are fixed.
    """
    return sample or isinstance(player, RandomPlayer)


def _logged(log: EpisodeLog, played: _PlayedStep, group: str) -> Episodes:
    reward, live, first = (x[group][None] for x in (played.reward, played.live, played.first))
    return log.add(reward, live, played.done[None], first=first)


def _ended(log: EpisodeLog, played: _PlayedStep, group: str, counting: Tensor) -> list[list[float]]:
    """Add a step to a group's log. Gives the return and length of each episode that it ends."""
    episodes = _logged(log, played, group)
    if not played.done.any():
        return []
    pairs = [episodes.per_agent(x)[0] for x in (episodes.returns, episodes.lengths)]
    return torch.stack(pairs, 1)[episodes.counted()[0] & counting].tolist()


def _score(rows: np.ndarray) -> Score:
    returns, count = rows[:, 0], len(rows)
    mean, length = rows.mean(0).tolist()
    if count == 1:
        return Score(mean, None, None, None, length, returns.tolist())
    std = float(returns.std(ddof=1))
    margin = student_t(count - 1) * std / sqrt(count)
    return Score(mean, mean - margin, mean + margin, std, length, returns.tolist())
