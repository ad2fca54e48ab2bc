"""Whole episodes, played by a policy and the fixed players."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from math import ceil

import numpy as np
import torch

from mappo.algorithm.episodes import EpisodeLog
from mappo.errors import RunError
from mappo.inference.eval_config import most_envs
from mappo.inference.fixed_players import ActorInMode, EarlierRun, mode_of
from mappo.inference.players import Setup
from mappo.inference.scorecard import PlayedStep, Scorecard
from mappo.inference.seeded_envs import SeededEnvs, own_global_randomness
from mappo.models.players import Player
from mappo.policy import Policy
from mappo.spec import View, agent_count
from mappo.trees import tree_items

LONGEST_EPISODE = 100_000
MOST_FRAMES = 1000
Players = Mapping[str, Player | ActorInMode]  # by group


class Match:
    """Plays any policy for the groups that a set-up has not fixed.

    It has environments, scripts and random streams of its own, so it cannot disturb a training.
    """

    def __init__(self, setup: Setup, keep_envs: bool = False) -> None:
        """With `keep_envs`, the environments last from one call to the next, until `close`."""
        self._most_envs, self._keep_envs = most_envs(setup.config), keep_envs
        self._source, self._spec, self._device = setup.source, setup.spec, setup.device
        self.fixed = {k: _for_match(x, setup.device) for k, x in setup.players.items()}
        self._kept: dict[tuple[int, bool], SeededEnvs] = {}

    def players(self, policy: Policy, sample: bool | None = None) -> Players:
        """Who plays for each group. Raises if the policy does not fit one.

        `sample` overrules the mode of this policy, and not that of a fixed player.
        """
        mode = mode_of(policy, sample)
        return {
            name: self.fixed[name]
            if name in self.fixed
            else ActorInMode(policy.actor_for(group), mode)
            for name, group in self._spec.groups.items()
        }

    def play(
        self,
        players: Players,
        episodes: int,
        seed: int,
        *,
        longest: int | None = None,
        by_slot: bool = False,
    ) -> Scorecard:
        """Play that many episodes, or until one of them has gone on for `longest` steps.

        The card then says how many are unfinished. Without `longest`, an endless one is an error.
        """
        envs, groups = self.width(episodes), self._spec.groups
        by_life = not self._source.batched and any(g.anonymous for g in groups.values())
        logs = {
            k: EpisodeLog(envs, len(g.agents), self._device, by_life) for k, g in groups.items()
        }
        card = Scorecard(logs, episodes, envs, by_slot)
        with closing(self.steps(players, envs, seed)) as steps:
            while card.unfinished and card.longest < (longest or LONGEST_EPISODE):
                card.add(next(steps))
        if card.unfinished and longest is None:
            raise RunError(
                f"An episode is still going after {LONGEST_EPISODE:,} steps. Give episodes an end "
                "with env.max_steps. If greedy play goes round in circles, add --sample."
            )
        return card

    def frames(self, players: Players, seed: int) -> Generator[np.ndarray, None, None]:
        """One episode as pictures, up to `MOST_FRAMES` of them."""
        with closing(self.steps(players, 1, seed, render=True)) as steps:
            for played in islice(steps, MOST_FRAMES):
                yield played.frame
                if played.done[0]:
                    return

    def width(self, episodes: int) -> int:
        """The fewest environments that need no more rounds than the largest batch would."""
        agents = agent_count(self._spec)
        most = 512 if self._source.batched else min(16, self._most_envs or 16)
        most = max(1, min(most, 8192 // agents, self._source.most_envs or most))
        return ceil(episodes / ceil(episodes / most))

    def steps(
        self, players: Players, envs: int, seed: int, render: bool = False
    ) -> Generator[PlayedStep, None, None]:
        """Steps without end. Close the generator, which holds the global random streams."""
        # Three streams from one seed would repeat each other's numbers.
        own_seed, env_seed, global_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
        generator = torch.Generator(self._device).manual_seed(own_seed)
        with own_global_randomness(self._device), self._opened(envs, render) as opened:
            env, view = opened.start(env_seed, global_seed)
            states = {name: player.initial_state(envs) for name, player in players.items()}
            next_starts = self._starts(view)
            while True:
                frame, starts = opened.render(), next_starts
                live = {name: slots.live.clone() for name, slots in view.groups.items()}
                first = {name: slots.first.clone() for name, slots in view.groups.items()}
                acting = {name: slots.acting.clone() for name, slots in view.groups.items()}
                with torch.no_grad():
                    by_group = {
                        name: player.step(view.groups[name], states[name], generator)
                        for name, player in players.items()
                    }
                    step = env.step({name: played.action for name, played in by_group.items()})
                reward = {name: outcome.reward for name, outcome in step.outcomes.items()}
                states = {
                    name: played.state.add_reward(reward[name]) for name, played in by_group.items()
                }
                view, done = step.view, step.view.first
                finished = done if step.abandoned is None else done & ~step.abandoned
                next_starts = self._starts(view)
                yield PlayedStep(
                    frame=frame,
                    starts=starts,
                    next_starts=next_starts,
                    live=live,
                    first=first,
                    acting=acting,
                    reward=reward,
                    truncated={name: x.truncated for name, x in step.outcomes.items()},
                    done=done,
                    finished=finished,
                    metrics=step.metrics,
                )

    def close(self) -> None:
        """Let go of the environments. A later call opens them again."""
        while self._kept:
            self._kept.popitem()[1].close()

    def _starts(self, view: View) -> dict[int, int]:
        """A batched environment has no separate copies that could repeat each other."""
        begun = [] if self._source.batched else view.first.nonzero()[:, 0].tolist()
        return {env: hash(tuple(_observed_bytes(view, env))) for env in begun}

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


def _for_match(player: Player, device: torch.device) -> Player | ActorInMode:
    """A fixed player, with nothing in it that a training also changes."""
    if isinstance(player, EarlierRun):
        return player.actor
    return player.anew().to(device)


def _observed_bytes(view: View, env: int) -> Iterator[bytes]:
    for slots in view.groups.values():
        for _, x in tree_items(slots.observation):
            yield x[env][slots.observed[env]].cpu().numpy().tobytes()
