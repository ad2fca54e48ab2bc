"""Three unlike agents, and a critic that sees all observations and the other agents' actions.

python examples/critic_sees_actions.py [STEPS]
"""

import sys
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import mappo

WIDTHS = {"leader": 120, "wing_0": 150, "wing_1": 150}


class Formation(ParallelEnv):
    """One of four orders is hidden in noise. All are paid the share of agents that follow it."""

    def __init__(self) -> None:
        self.possible_agents, self.episodes = list(WIDTHS), 0

    def observation_space(self, agent: str) -> Box:
        return Box(0, 2, (WIDTHS[agent],))

    def action_space(self, agent: str) -> Discrete:
        return Discrete(4)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.rng, self.agents = np.random.default_rng(seed), list(WIDTHS)
        self.steps_left = (85, 34)[self.episodes % 2]
        self.episodes += 1
        return self.observe(), {agent: {} for agent in WIDTHS}

    def step(self, actions: dict[str, int]) -> Any:
        share = np.mean([action == self.order for action in actions.values()])
        self.steps_left -= 1
        self.agents = self.agents if self.steps_left else []
        paid, terminated, truncated = (
            dict.fromkeys(WIDTHS, x) for x in (share, False, not self.agents)
        )
        return self.observe(), paid, terminated, truncated, {agent: {} for agent in WIDTHS}

    def observe(self) -> dict[str, np.ndarray]:
        self.order = self.rng.integers(4)
        return {
            agent: self.rng.random(width, np.float32) + (np.arange(width) % 4 == self.order)
            for agent, width in WIDTHS.items()
        }


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 40_000
    for metrics in mappo.Trainer(
        mappo.Config(steps=steps, critic={"actions": True}), env=Formation
    ):
        reward = metrics["step_reward/leader"]
        print(f"{metrics['env_steps']:>7,} steps: {reward:.0%} of the orders are followed")
