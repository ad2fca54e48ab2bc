"""An RLlib-style environment, and one actor of your own that its two agents share.

python examples/shared_actor.py [STEPS]
"""

import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from torch import Tensor, nn

import mappo

AGENTS = ("0", "65537")


class Reach(gymnasium.Env):
    """Each agent walks to a target 30 away. Spaces keyed by agent make it multi-agent."""

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        place = Box(-100, 100, (2,))
        self.observation_space = Dict({a: Dict(current_pos=place, target=place) for a in AGENTS})
        self.action_space = Dict({agent: Box(-2, 2, (2,)) for agent in AGENTS})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi, len(AGENTS))
        self.position = self.np_random.uniform(-30, 30, (len(AGENTS), 2))
        self.target = self.position + 30 * np.stack([np.cos(angle), np.sin(angle)], 1)
        self.steps = 0
        return self.observe(), {}

    def step(self, actions: Any) -> Any:
        self.position = np.clip(self.position + np.array([actions[a] for a in AGENTS]), -100, 100)
        self.steps += 1
        rewards = dict(zip(AGENTS, -self.distances() / 30, strict=True))
        return self.observe(), rewards, {"__all__": False}, {"__all__": self.steps == 25}, {}

    def observe(self) -> dict[str, Any]:
        places = zip(AGENTS, self.position, self.target, strict=True)
        return {agent: {"current_pos": here, "target": there} for agent, here, there in places}

    def distances(self) -> np.ndarray:
        return np.linalg.norm(self.target - self.position, axis=1)


class Walker(nn.Module):
    """Gets both agents stacked on the axis A, and returns one tensor for both."""

    def __init__(self, spec: mappo.ActorSpec) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, spec.outputs))

    def forward(self, inputs: mappo.Inputs, memory: None) -> Tensor:
        way = inputs.observation["target"] - inputs.observation["current_pos"]  # [T, B, A, 2]
        return self.layers(way / 30)  # [T, B, A, 2] the means of the action


def final_distance(policy: mappo.Policy, episodes: int = 20) -> float:
    env, distances = Reach(), []
    for seed in range(episodes):
        observations, _ = env.reset(seed=seed)
        truncated = {"__all__": False}
        while not truncated["__all__"]:
            actions = policy.act(observations, deterministic=True)
            observations, _, _, truncated, _ = env.step(actions)
        distances.append(env.distances())
    return float(np.mean(distances))


if __name__ == "__main__":
    config = mappo.Config(steps=int(sys.argv[1]) if sys.argv[1:] else 100_000)
    policy = mappo.Trainer(config, env=Reach, actor=Walker).train()
    print(f"The agents start 30 from their targets, and end {final_distance(policy):.2f} away.")
