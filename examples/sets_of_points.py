"""Observations of varying length: agents learn from up to 6 points, and then play with 12.

python examples/sets_of_points.py [STEPS [SEED]]
"""

import sys
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Sequence
from pettingzoo import ParallelEnv

import mappo


class NearestSide(ParallelEnv):
    """Each agent sees some points around it, in any order, and earns 1 for naming the side on
    which the nearest one lies: left, right, below or above."""

    possible_agents = ("agent_0", "agent_1")

    def __init__(self, fewest: int = 1, most: int = 6) -> None:
        self.fewest, self.most = fewest, most

    def observation_space(self, agent: str) -> Sequence:
        return Sequence(Box(-1, 1, (2,)), stack=True)

    def action_space(self, agent: str) -> Discrete:
        return Discrete(4)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        rng, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        counts = {agent: rng.integers(self.fewest, self.most + 1) for agent in self.agents}
        self.points = {agent: rng.uniform(-1, 1, (n, 2)).astype("f") for agent, n in counts.items()}
        return self.points, {}

    def step(self, actions: dict[str, int]) -> Any:
        rewards = {agent: float(x == side(self.points[agent])) for agent, x in actions.items()}
        self.agents = []
        return self.points, rewards, dict.fromkeys(actions, True), {}, {}


def side(points: np.ndarray) -> int:
    nearest = points[np.linalg.norm(points, axis=1).argmin()]
    axis = np.abs(nearest).argmax()
    return 2 * axis + (nearest[axis] > 0)


def share_right(policy: mappo.Policy, env: NearestSide, games: int) -> float:
    starts = (env.reset(seed)[0] for seed in range(games))
    rewards = [env.step(policy.act(seen, deterministic=True))[1] for seen in starts]
    return float(np.mean([list(x.values()) for x in rewards]))


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 60_000
    seed = int(sys.argv[2]) if sys.argv[2:] else 0
    one_move = {"time_limit": "terminal"}  # its episodes are meant to last one step
    config = mappo.Config(steps=steps, seed=seed, env={"max_items": 6, **one_move})
    trainer = mappo.Trainer(config, env=NearestSide)
    *_, metrics = trainer
    games = min(1000, steps)
    few, many = (
        share_right(trainer.policy, x, games) for x in (NearestSide(), NearestSide(12, 12))
    )
    print(f"They name the side {few:.1%} of the time with 1 to 6 points, and {many:.1%} with 12.")
