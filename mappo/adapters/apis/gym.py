"""Gymnasium's API: for one agent, or with a tuple or a row for each of several."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Tuple

from mappo.adapters.apis import dialects
from mappo.adapters.apis.declared import declared_space
from mappo.adapters.apis.dialects import is_sequence, is_set
from mappo.adapters.apis.report import Game, Report, add_rewards
from mappo.adapters.apis.rows import joined, space_row, value_row
from mappo.errors import UsageError

AGENT = "agent_0"


@dataclass(frozen=True)
class Rows:
    """How the agents of one environment share its spaces."""

    count: int
    split_observations: bool = True  # the space has a part per agent, and is not each one's
    split_actions: bool = True
    one_observation: bool = False  # everyone sees the same


class SingleGame(Game):
    api = "Gymnasium, one agent"

    def roster(self) -> list[Any]:
        return [AGENT]

    def spaces(self, agent: Any) -> tuple[Any, Space]:
        return declared_space(self.env, "observation"), declared_space(self.env, "action")

    def reset(self, seed: int) -> Report:
        observation, info = dialects.reset(self.env, seed)
        return Report({AGENT: observation}, {AGENT: info}, (AGENT,))

    def step(self, actions: dict[Any, Any]) -> Report:
        seen, reward, terminated, truncated, info = dialects.step(self.env, actions[AGENT])
        if is_sequence(terminated) or is_sequence(truncated):
            terminated, truncated = _as_one(terminated, truncated)
        alive = () if terminated or truncated else (AGENT,)
        cut_short = (AGENT,) if truncated and not terminated else ()
        return Report({AGENT: seen}, {AGENT: info}, alive, None, {AGENT: reward}, cut_short)


def _as_one(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    """With a flag for each part, it is over once all are set."""
    return bool(np.all(terminated)), bool(np.logical_or(terminated, truncated).all())


class TupleGame(Game):
    """Rewards and flags are one per agent, or one for all."""

    api = "Gymnasium, a tuple of agents"
    lists_by_agent = True

    def __init__(self, env: Any, rows: Rows) -> None:
        super().__init__(env)
        self.rows = rows
        self.agents = [f"agent_{i}" for i in range(rows.count)]
        self.last_rewards: Any = None  # as the environment gave them
        self.flags_by_agent = False  # whether it has ever given a flag for each
        self._joint_space = declared_space(env, "action") if rows.split_actions else None

    def roster(self) -> list[Any]:
        return self.agents

    def spaces(self, agent: Any) -> tuple[Any, Space]:
        index, rows = self.agents.index(agent), self.rows
        seen, does = declared_space(self.env, "observation"), declared_space(self.env, "action")
        return (
            space_row(seen, index) if rows.split_observations else seen,
            space_row(does, index) if rows.split_actions else does,
        )

    def reset(self, seed: int) -> Report:
        observations, info = dialects.reset(self.env, seed)
        return self.report(observations, 0.0, False, False, info)

    def step(self, actions: dict[Any, Any]) -> Report:
        return self.report(*dialects.step(self.env, self.joint(actions)))

    def joint(self, actions: dict[Any, Any]) -> Any:
        return joined(self._joint_space, [actions[agent] for agent in self.agents])

    def report(self, seen: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Report:
        if len(self.agents) > 1:
            reward, terminated, truncated = map(_unwrapped, (reward, terminated, truncated))
        self.last_rewards = reward
        self.flags_by_agent = (
            self.flags_by_agent or is_sequence(terminated) or is_sequence(truncated)
        )
        ended = self._flagged(terminated, "terminations")
        cut = self._flagged(truncated, "truncations")
        common = info if isinstance(info, Mapping) else {}
        if common.get("action_mask") is not None:
            info = [{"action_mask": mask} for mask in common["action_mask"]]
        return Report(
            observations=self._observations(seen),
            infos={} if isinstance(info, Mapping) else self.by_agent(info, "infos"),
            alive=[a for a in self.agents if not ended[a] and not cut[a]],
            rewards=self.by_agent(reward, "rewards"),
            truncated=[a for a in self.agents if cut[a] and not ended[a]],
            common=common,
            idle=[a for a in self.agents if ended[a] or cut[a]],  # the tuple has no gaps
        )

    def by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if not is_sequence(values):
            return dict.fromkeys(self.agents, values)
        if len(values) != len(self.agents):
            raise UsageError(
                f"The environment returned {len(values)} {name} for {len(self.agents)} agents. "
                "Return one per agent, also for those that have finished."
            )
        return dict(zip(self.agents, values, strict=True))

    def _flagged(self, flags: Any, name: str) -> dict[str, bool]:
        if isinstance(flags, Mapping):
            raise UsageError(
                f"The environment returned its {name} as a dict, but its observations by place. "
                "Return one flag for all, or a list with one per agent."
            )
        return {agent: is_set(flag) for agent, flag in self.by_agent(flags, name).items()}

    def _observations(self, seen: Any) -> dict[str, Any]:
        if self.rows.one_observation:
            return dict.fromkeys(self.agents, seen)
        if isinstance(seen, Mapping):  # each of its entries has a row per agent
            return {agent: value_row(seen, i) for i, agent in enumerate(self.agents)}
        return self.by_agent(seen, "observations")


def _unwrapped(values: Any) -> Any:
    """One reward or flag for all may come in a list of one."""
    return (
        values[0] if is_sequence(values) and len(values) == 1 and not np.ndim(values[0]) else values
    )


class JointGame(Game):
    """`env.agents=1`: one agent sees what all do, chooses all actions and gets all rewards."""

    def __init__(self, several: TupleGame) -> None:
        super().__init__(several.env)
        self.api, self._several = f"{several.api}, played as one", several

    def roster(self) -> list[Any]:
        return [AGENT]

    def spaces(self, agent: Any) -> tuple[Any, Space]:
        seen, does = zip(*map(self._several.spaces, self._several.agents), strict=True)
        return None if seen[0] is None else Tuple(seen), Tuple(does)

    def zero_sum(self) -> bool:
        return False

    def state(self) -> Any:
        return self._several.state()

    def state_space(self) -> Any:
        return self._several.state_space()

    def reset(self, seed: int) -> Report:
        return self._as_one(self._several.reset(seed))

    def step(self, actions: dict[Any, Any]) -> Report:
        each = dict(zip(self._several.agents, actions[AGENT], strict=True))
        return self._as_one(self._several.step(each))

    def _as_one(self, report: Report) -> Report:
        agents, rewards, total = self._several.agents, self._several.last_rewards, None
        for reward in rewards if is_sequence(rewards) else [rewards]:
            total = add_rewards(total, reward)
        masks = [report.mask(agent) if agent in report.alive else None for agent in agents]
        return Report(
            observations={AGENT: tuple(report.observations[agent] for agent in agents)},
            infos=report.infos,
            alive=(AGENT,) if report.alive else (),
            rewards={AGENT: total},
            truncated=(AGENT,) if report.truncated and not report.alive else (),
            common=report.common,
            masks={AGENT: masks} if any(mask is not None for mask in masks) else {},
        )
