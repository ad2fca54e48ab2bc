"""Clone an expert, and go on from the clone with PPO.

python examples/cloning.py [STEPS [SEED]]
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from pettingzoo import ParallelEnv

import mappo


class Walk(ParallelEnv):
    """Two agents walk to targets that are 30 away. Each step costs the distance that is left."""

    possible_agents = ("agent_0", "agent_1")

    def observation_space(self, agent: str) -> Dict:
        return Dict(position=Box(-100, 100, (2,)), target=Box(-100, 100, (2,)))

    def action_space(self, agent: str) -> Box:
        return Box(-2, 2, (2,))

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        angle = self.rng.uniform(0, 2 * np.pi, 2)
        self.target = self.rng.uniform(-30, 30, (2, 2))
        self.position = self.target + 30 * np.stack([np.cos(angle), np.sin(angle)], 1)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions: dict[str, np.ndarray]) -> Any:
        self.position = self.position + np.clip([actions[a] for a in self.agents], -2, 2)
        self.steps += 1
        distances = np.linalg.norm(self.target - self.position, axis=1)
        rewards = dict(zip(self.agents, -distances / 30, strict=True))
        over = dict.fromkeys(self.agents, self.steps == 25)
        self.agents = [] if self.steps == 25 else self.agents
        return self.observe(), rewards, dict.fromkeys(over, False), over, {}

    def observe(self) -> dict[str, Any]:
        places = zip(self.possible_agents, self.position, self.target, strict=True)
        return {agent: {"position": here, "target": there} for agent, here, there in places}


def expert(observation: dict[str, np.ndarray]) -> np.ndarray:
    return np.clip(observation["target"] - observation["position"], -2, 2)


def expert_episode(seed: int) -> Iterator[tuple[dict, dict]]:
    """Each step's observations and actions, as the environment has them."""
    env = Walk()
    observations, _ = env.reset(seed)
    while env.agents:
        actions = {agent: expert(observations[agent]) for agent in env.agents}
        yield observations, actions
        observations, *_ = env.step(actions)


def clone(trainer: mappo.Trainer, episodes: int = 100, updates: int = 600) -> None:
    model = trainer.networks.players["agent"]
    shown = mappo.Demonstrations.from_episodes(model, map(expert_episode, range(episodes)))
    shown.fit_statistics()
    # The actor alone, so that the standard deviation stays wide enough for PPO to explore.
    optimizer = torch.optim.Adam(model.actor.parameters(), 3e-3)
    for _ in range(updates):
        loss = -shown[torch.randint(len(shown), (16,))].log_prob().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def score(trainer: mappo.Trainer) -> float:
    result = mappo.evaluate(trainer.policy, env=Walk, episodes=100, sample=False)
    return result.scores["agent"].mean


if __name__ == "__main__":
    config = mappo.Config(
        steps=int(sys.argv[1]) if sys.argv[1:] else 20_000,
        seed=int(sys.argv[2]) if sys.argv[2:] else 0,
        rollout={"workers": 0},
        model={"freeze_statistics": True},  # or the clone's inputs would move under it
        ppo={"lr": 3e-4, "critic_lr": 3e-3},  # the actor is nearly there, and the critic is new
    )
    torch.manual_seed(config.seed)
    trainer = mappo.Trainer(config, env=Walk)
    clone(trainer)
    cloned, later = score(trainer), [score(trainer) for _ in trainer]
    print(f"The clone scores {cloned:.2f}, then {min(later):.2f} at worst, {later[-1]:.2f} last.")
