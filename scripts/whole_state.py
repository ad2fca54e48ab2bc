"""MaMuJoCo as HARL sets it up, for docs/results.md: each agent sees the whole robot.

MaMuJoCo has no setting for that. Its `agent_obsk=None` leaves one agent that moves every joint.
"""

from typing import Any

from pettingzoo import ParallelEnv

from mappo.adapters.mamujoco import make


class WholeState(ParallelEnv):
    def __init__(self, robot: str) -> None:
        self.split = make(robot)
        self.robot, self.possible_agents = self.split.single_agent_env, self.split.possible_agents

    def observation_space(self, agent: str) -> Any:
        return self.robot.observation_space

    def action_space(self, agent: str) -> Any:
        return self.split.action_space(agent)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = list(self.possible_agents)
        return self._for_each(self.robot.reset(seed=seed))

    def step(self, actions: dict[str, Any]) -> Any:
        result = self.robot.step(self.split.map_local_actions_to_global_action(actions))
        if result[2] or result[3]:
            self.agents = []
        return self._for_each(result)

    def state(self) -> Any:
        return self.split.state()

    def _for_each(self, values: tuple[Any, ...]) -> tuple[dict[str, Any], ...]:
        return tuple(dict.fromkeys(self.possible_agents, x) for x in values)
