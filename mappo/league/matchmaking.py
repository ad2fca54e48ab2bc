"""The league between updates: it takes snapshots, draws opponents, and rates the learner."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mappo.algorithm.episodes import Episodes
from mappo.algorithm.sides import cooperate
from mappo.config import Config
from mappo.errors import MappoWarning, UsageError
from mappo.league.opponents import Opponent, Opponents
from mappo.league.pool import EMPTY, Snapshots
from mappo.league.sides import LeagueSides
from mappo.league.standings import Standings
from mappo.models.changes import built_alike
from mappo.models.copies import copied
from mappo.models.networks import Networks
from mappo.models.players import Player
from mappo.system.ranks import Ranks
from mappo.system.seeds import stream_seed
from mappo.trees import tree_map

SNAPSHOTS_PER_RUN = 32
HALF_LIFE = 0.25  # of a game in the rating, in snapshot intervals. A longer one makes it lag
TELLING_GAMES = 64  # that show whether the sides compete
NOBODY = -1


@dataclass(frozen=True)
class Games:
    member: np.ndarray  # [games] the opponent's place in the pool
    side: np.ndarray  # [games] the side that it played
    returns: np.ndarray  # [games, sides]


class League:
    """The pool's members are its snapshots, and then the players under `league.others`."""

    def __init__(
        self,
        config: Config,
        networks: Networks,
        sides: LeagueSides,
        *,
        others: Mapping[str, dict[str, Player]],
        league_envs: int,
        steps_per_update: int,
        ranks: Ranks,
        generator: torch.Generator,
    ) -> None:
        self._config, self._networks, self._ranks = config.league, networks, ranks
        self._sides, self._others, self._seed = sides, others, int(config.seed)
        self._steps_per_update = steps_per_update
        self.spread_over(config.schedule_steps or config.steps)
        lanes = max(min(config.league.lanes, league_envs // sides.trained), 1)
        self.opponents = Opponents(
            networks, sides.agents, sides.trained, league_envs, lanes, generator
        )
        self._unjudged: list[np.ndarray] | None = []  # returns, until they show a competition
        self._build()

    def spread_over(self, horizon: int) -> None:
        """Space the snapshots for a run of so many steps."""
        self._every = self._config.every_steps or max(1, horizon // SNAPSHOTS_PER_RUN)
        self._interval = max(self._every, self._steps_per_update)  # in effect

    def prepare(self, steps: int, first: Tensor) -> None:
        """Before a rollout. `first` marks the environments in which no move has been made yet."""
        self._follow_models()
        self.standings.half_life = HALF_LIFE * self._interval
        newest = self.snapshots.steps.max(initial=EMPTY)
        if self._config.size and (newest == EMPTY or steps // self._every > newest // self._every):
            self.standings.enter(self.snapshots.add(self._actors(), steps))

        opponents, begun = self.opponents, ~first[: self.opponents.envs]
        busy = set(opponents.which[begun].tolist()) if self._who[:, 0].max() != NOBODY else set()
        random = np.random.default_rng(stream_seed(self._seed, "league", self._ranks.rank, steps))
        for number in sorted({0, 1} - busy):
            for seat in range(number, len(self._who), 2):
                self._bring_in(seat, self._draw(random))
            opponents.newest.fill_(number)
        waiting = torch.arange(opponents.envs, device=first.device) // opponents.turns % 2
        opponents.which.copy_(opponents.which.where(begun, opponents.newest) if busy else waiting)
        self._seat()
        self._start = [x.cpu().numpy().copy() for x in (opponents.which, opponents.side)]

    def record(self, episodes: Episodes, steps: int) -> dict[str, float]:
        """After a rollout. Returns the league's metrics."""
        found = self._ranks.gather(self._games(episodes))
        games = Games(*map(np.concatenate, zip(*(vars(x).values() for x in found), strict=True)))
        metrics = {"league/snapshots": self._filled().sum()}
        for side, name in enumerate(list(self._sides.agents)[: self._sides.trained]):
            if (own := games.side != side).any():
                metrics[f"league/return/{name}"] = games.returns[own, side].mean()
        metrics |= self._with_others(games) if self._config.partners else self._rate(games, steps)
        return {name: float(x) for name, x in metrics.items()}

    def _with_others(self, games: Games) -> dict[str, Any]:
        """The mean of all sides' returns with each partner that has a name."""
        met = {k: games.member == i for i, k in enumerate(self._others, self._config.size)}
        return {f"league/with/{k}": games.returns[x].mean() for k, x in met.items() if x.any()}

    def _rate(self, games: Games, steps: int) -> dict[str, Any]:
        self._require_competition(games.returns)
        standings, size = self.standings, self._config.size
        for member in set(games.member.tolist()) - {NOBODY}:
            against = games.member == member
            standings.add(member, games.side[against], games.returns[against], steps)
        standings.rate(steps)

        metrics = {"league/rating": standings.rating}
        if (met := standings.games[:size] > 0).any():
            metrics["league/score"] = standings.scores[:size][met].mean()
            metrics["league/lowest_score"] = standings.scores[:size][met].min()
        for member, name in enumerate(self._others, size):
            if standings.games[member]:
                metrics[f"league/score/{name}"] = standings.scores[member]
        return metrics

    def restart(self) -> None:
        """The episodes that were under way are gone."""
        self.opponents.log.open.zero_()
        self._who[:] = NOBODY

    def shared_state(self) -> dict[str, Any]:
        """Views of the pool's filled places, which are its first ones."""
        self._follow_models()
        filled = int(self._filled().sum())
        return {
            "steps": torch.from_numpy(self.snapshots.steps),
            "weights": tree_map(lambda x: x[:filled], self.snapshots.weights),
            "standings": self.standings.state(filled),
        }

    def make_room(self, saved: Mapping[str, Tensor]) -> None:
        """Fill as many places as a checkpoint has, so that `shared_state` has its shapes."""
        self._follow_models()
        steps = saved.get("league/steps")
        if steps is not None and steps.shape == self.snapshots.steps.shape:
            self.snapshots.steps[:] = steps.cpu().numpy()

    def episode_state(self) -> dict[str, Any]:
        """An opponent may have left the pool since its episodes began, so its weights are here."""
        opponents = self.opponents
        return {
            "who": torch.from_numpy(self._who),
            "episodes": (opponents.newest, opponents.which, opponents.side, opponents.log.open),
            "weights": tuple({k: dict(x.state_dict()) for k, x in c.items()} for c in self._copies),
            "states": tuple(tuple(x.states for x in each) for each in self._kinds),
        }

    def _actors(self) -> dict[str, Any]:
        return {name: self._networks.players[name] for name in self._networks.trained}

    def _build(self) -> None:
        actors, size, sides = self._actors(), self._config.size, self._sides
        self.snapshots = Snapshots(actors, size)
        members, half_life = size + len(self._others), HALF_LIFE * self._interval
        self.standings = Standings(size, members, sides.trained, len(sides.agents), half_life)
        # Snapshots are loaded into these, so that a replay finds their weights in the same place.
        self._copies, self._kinds, device = [], [], self.opponents.which.device
        for start, stop in self.opponents.lanes:
            others = [
                {k: x.anew().to(device) for k, x in each.items()} for each in self._others.values()
            ]
            for _ in range(2):
                copies = {name: copied(x).requires_grad_(False) for name, x in actors.items()}
                self._copies.append(copies)
                self._kinds.append([_opponent(x, stop - start) for x in (copies, *others)])
        # Each opponent's place, and its snapshot's step.
        self._who = np.full((len(self._copies), 2), NOBODY)
        self._seat()

    def _follow_models(self) -> None:
        if all(built_alike(x, self._copies[0][name]) for name, x in self._actors().items()):
            return
        if self._filled().any():
            message = "An actor's layers were changed, so the league's pool and rating start anew."
            warnings.warn(message, MappoWarning, stacklevel=2)
        self._build()

    def _filled(self) -> np.ndarray:
        return self.snapshots.steps != EMPTY

    def _draw(self, random: np.random.Generator) -> int:
        chances = np.append(self._filled(), np.ones(len(self._others)))
        if self._config.sampling == "hard":
            chances *= self.standings.hardness() + 1e-3  # so that old results are tried again
        return int(random.choice(len(chances), p=chances / chances.sum()))

    def _bring_in(self, seat: int, member: int) -> None:
        self._who[seat] = member, 0
        if member < self._config.size:
            self._who[seat, 1] = self.snapshots.steps[member]
            self.snapshots.load(member, self._copies[seat])

    def _seat(self) -> None:
        kinds = np.maximum(self._who[:, 0] - self._config.size + 1, 0)
        self.opponents.playing = [each[k] for each, k in zip(self._kinds, kinds, strict=True)]

    def _games(self, episodes: Episodes) -> Games:
        """This rank's. One against a snapshot that has left the pool is against `NOBODY`."""
        nth, env = episodes.ended.cpu().numpy().nonzero()
        (which, side), (member, step) = self._start, self._who.T
        which = np.where(nth == 0, which[env], int(self.opponents.newest))
        stays = np.append(self.snapshots.steps, np.zeros(len(self._others)))[member] == step
        returns = episodes.returns[episodes.ended].cpu().numpy()
        side = (side[env] + nth) % self._sides.trained
        lane = np.searchsorted([stop for _, stop in self.opponents.lanes], env, "right")
        return Games(np.where(stays, member, NOBODY)[2 * lane + which], side, returns)

    def _require_competition(self, returns: np.ndarray) -> None:
        """Only a run that has just begun is stopped. Rewards may take longer to come."""
        if self._unjudged is None:
            return
        returns = np.concatenate([*self._unjudged, returns])
        together = cooperate(returns) if len(returns) >= TELLING_GAMES else None
        self._unjudged = [returns[-4 * TELLING_GAMES :]] if together is None else None
        if not together:
            return
        problem = (
            f"league.past is for sides that compete, but the returns of "
            f"{' and '.join(self._sides.agents)} rise and fall together. For a cooperative task, "
            "set league.past=0, or league.partners=true."
        )
        named = self._sides.why in ("league.sides", "env.teams")
        if not named:
            problem += " If these sides do compete, or others do, name them in league.sides."
        early = self.snapshots.steps.max() <= self._interval * 4
        if early and (not named or np.allclose(returns, returns[:, :1])):
            raise UsageError(problem)
        warnings.warn(problem, MappoWarning, stacklevel=2)


def _opponent(players: Mapping[str, Player], envs: int) -> Opponent:
    return Opponent(dict(players), {name: x.initial_state(envs) for name, x in players.items()})
