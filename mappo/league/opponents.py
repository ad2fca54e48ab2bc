"""Earlier versions that play one side in some environments. `matchmaking.py` chooses them.

The shapes stay as they are. The learner is shown an opponent's agents as observed, but as neither
live nor acting, so no loss and no advantage has to know about them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mappo.algorithm.collector import Actions, StepEnv
from mappo.algorithm.episodes import EpisodeLog, Episodes
from mappo.algorithm.execution import Replay
from mappo.algorithm.rollout import Rollout, store
from mappo.algorithm.sides import Sides
from mappo.models.networks import Networks
from mappo.models.players import ActorState, Player
from mappo.models.replayable import replayable
from mappo.spec import Slots, TimeStep, View
from mappo.trees import Tree, tree_map, tree_where


@replayable
@dataclass
class Opponent:
    """One member of the pool, with a player and a memory for each trained group."""

    players: dict[str, Player]
    states: dict[str, ActorState]


@replayable
class Opponents:
    """In each of the first `envs` environments, one side is played by an opponent.

    They are split into `lanes`, each with two opponents of its own. New episodes go to the
    `newest`. The other one finishes its episodes, and is then replaced.
    """

    def __init__(
        self,
        networks: Networks,
        sides: Sides,
        turns: int,
        envs: int,
        lanes: int,
        generator: torch.Generator,
    ) -> None:
        self.envs, self.generator, device = envs, generator, generator.device
        self.lanes = [(i * envs // lanes, (i + 1) * envs // lanes) for i in range(lanes)]
        self.turns = turns  # the first so many sides go to the opponent in turn
        self.playing: list[Opponent] = []  # two for each lane
        self.newest = torch.zeros((), dtype=torch.long, device=device)
        self.which = torch.zeros(envs, dtype=torch.long, device=device)  # of the two, by episode
        self.side = torch.arange(envs, device=device) % turns  # the opponent's, by episode
        self.log = EpisodeLog(envs, len(sides), device)

        index = {agent: i for i, agents in enumerate(sides.values()) for agent in agents}
        groups = {name: networks.players[name].group.agents for name in networks.players}
        every = {k: torch.tensor([index[x] for x in g], device=device) for k, g in groups.items()}
        self._side_of = {name: every[name] for name in networks.trained}  # [A]
        members = torch.nn.functional.one_hot(torch.cat([*every.values()])).float()
        self._side_means = members / members.sum(0)  # [all slots, sides]

    def join_in(self, step_env: Callable[[Actions], TimeStep], replay: Replay) -> StepEnv:
        """For one rollout: `step_env`, with the opponents' moves before it."""
        play, follow = replay(self.play), replay(self.follow)

        def step_together(view: View, actions: Actions) -> TimeStep:
            step = step_env(play(view.groups, actions))
            step = replace(step, final=step.final and self.hide(step.final))
            follow({name: x.reward for name, x in step.outcomes.items()}, step.view.first)
            return step

        return step_together

    def hide(self, view: View) -> View:
        """The view as the learner gets it."""
        groups = dict(view.groups)
        for name, side_of in self._side_of.items():
            slots = groups[name]
            learns = torch.ones_like(slots.live)
            learns[: self.envs] = side_of != self.side[:, None]
            groups[name] = replace(slots, live=slots.live & learns, acting=slots.acting & learns)
        return replace(view, groups=groups)

    def play(self, groups: dict[str, Slots], actions: Actions) -> Actions:
        """The learner's actions, with the opponents' put in where it is their side."""
        actions = dict(actions)
        for name in self._side_of:
            both = groups[name], actions[name]
            parts = [self._play_in(lane, name, both) for lane in range(len(self.lanes))]
            actions[name] = tree_map(
                lambda own, *theirs: torch.cat([*theirs, own[self.envs :]]), actions[name], *parts
            )
        return actions

    def _play_in(self, lane: int, name: str, both: tuple[Slots, Tree]) -> Tree:
        envs = slice(*self.lanes[lane])
        slots, chosen = tree_map(lambda x: x[envs], both)
        on_side = slots.acting & (self._side_of[name] == self.side[envs, None])
        for number, opponent in enumerate(self.playing[2 * lane : 2 * lane + 2]):
            here = (self.which[envs] == number)[:, None]
            acting, state = on_side & here, opponent.states[name]
            own = replace(slots, acting=acting, first=slots.first & here)  # both may be one script
            step = opponent.players[name].step(own, state, self.generator)
            store(state, slice(None), step.state)
            chosen = tree_where(acting, step.action, chosen)
        return chosen

    def follow(self, rewards: dict[str, Tensor], done: Tensor) -> None:
        """After a step. Where an episode has ended, the opponent moves on to the next side."""
        for seat, opponent in enumerate(self.playing):
            for name, state in opponent.states.items():
                if state.previous_reward is not None:
                    state.previous_reward.add_(rewards[name][slice(*self.lanes[seat // 2])])
        self.side.add_(done[: self.envs]).remainder_(self.turns)
        self.which.copy_(torch.where(done[: self.envs], self.newest, self.which))

    def settle(self, rollout: Rollout, abandoned: Tensor | None = None) -> Episodes:
        """Take the opponents' rewards out of the rollout. Returns each side's return by episode."""
        done = rollout.done[:, : self.envs]
        rewards = {name: x.reward[:, : self.envs] for name, x in rollout.outcomes.items()}
        by_side = torch.cat([*rewards.values()], 2) @ self._side_means
        side = (self.side - done.flip(0).cumsum(0).flip(0)) % self.turns  # [T, envs]
        for name, side_of in self._side_of.items():
            rewards[name].mul_(side_of != side[..., None])  # a NaN stays, and is found
        abandoned = None if abandoned is None else abandoned[:, : self.envs]
        return self.log.add(by_side, torch.ones_like(by_side), done, abandoned)
