"""Small environments and models whose numbers can be worked out by hand, and ways to use them."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv
from torch import nn

from mappo import Config, Policy, Trainer
from mappo.config.keys import ModelConfig
from mappo.models.checks.shapes import random_tree
from mappo.models.networks import OwnModels, build_policy
from mappo.spaces import flat_width, flatten

HERE = "tests.support.games"
TINY = ("rollout.envs=2", "rollout.length=8", "rollout.workers=0", "steps=16", "seed=0")
TINY += ("ppo.epochs=1", "ppo.minibatches=1", "model.hidden=[8]", "device=cpu")


def train(*words, run_dir="run", **own):
    """One tiny update, saved in `run_dir`."""
    return Trainer(Config.load(*TINY, f"run_dir={run_dir}", *words), **own).train(progress=False)


def lively_policy(groups, encoder=None, actor=None, **keys):
    """Untrained, but with normalisers that matter and actions that depend on every input."""
    torch.manual_seed(0)
    keys = ModelConfig(**{"hidden": [16], "memory_size": 8, "head_gain": 3.0} | keys)
    modules = {k: build_policy(g, keys, OwnModels(encoder, actor)) for k, g in groups.items()}
    for name, module in modules.items():
        seen = random_tree(groups[name].observation_space, (20,), np.random.default_rng(0))
        module.featurizer.update(seen, torch.ones(20, dtype=torch.bool))
        module.state_dict().get("actor.encoder.mlp.0.bias", torch.zeros(1)).zero_()
    own = {"encoder": encoder, "actor": actor}
    return Policy(modules, {k: f"{HERE}:{maker.__name__}" for k, maker in own.items() if maker})


class Counting(ParallelEnv):
    """Each step pays an agent its action, and `bonus` to `b_0`. It sees the step's number."""

    def __init__(self, agents=("a_0", "a_1", "b_0"), length=3, bonus=0.0, render_mode=None):
        self.possible_agents, self.length, self.bonus = list(agents), length, bonus
        self.render_mode = render_mode

    def observation_space(self, agent):
        return Box(0, 100, (1,))

    def action_space(self, agent):
        return Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {}

    def observe(self):
        return {agent: np.array([self.t], np.float32) for agent in self.agents}

    def step(self, actions):
        self.t += 1
        seen, over = self.observe(), dict.fromkeys(self.agents, self.t >= self.length)
        rewards = {a: float(x) + self.bonus * (a == "b_0") for a, x in actions.items()}
        self.agents = [] if self.t >= self.length else self.agents
        return seen, rewards, over, dict.fromkeys(over, False), {}

    def render(self):
        return np.full((20, 30, 3), 50 * self.t, np.uint8)


class Hybrid(ParallelEnv):
    """Dict observations with masks, and an action of three kinds."""

    possible_agents = ("scout_0", "scout_1", "scout_2")
    sees = Dict(
        action_mask=Box(0, 1, (9,), np.int8), radar=Box(-50, 50, (3,)), zone=Discrete(4, start=2)
    )
    does = Dict(
        fire=Discrete(4, start=-1),
        move=Box(-2, 6, (2,)),
        say=MultiDiscrete([2, 3]),
        throttle=Box(0, 9, (1,), np.int32),
    )

    def observation_space(self, agent):
        return self.sees

    def action_space(self, agent):
        return self.does

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        self.rng = np.random.default_rng(seed)
        return self.observe(), {}

    def observe(self):
        seen = {}
        for agent in self.agents:
            mask = self.rng.integers(2, size=9, dtype=np.int8)
            mask[self.rng.integers([0, 4, 6], [4, 6, 9])] = 1
            radar = self.rng.uniform(-1, 1, 3).astype(np.float32)
            seen[agent] = {"action_mask": mask, "radar": radar, "zone": self.rng.integers(2, 6)}
        return seen

    def step(self, actions):
        self.t += 1
        seen, over = self.observe(), dict.fromkeys(self.agents, self.t == 5)
        rewards = {agent: self.rng.normal() for agent in self.agents}
        self.agents = [] if self.t == 5 else self.agents
        return seen, rewards, over, dict.fromkeys(over, False), {}


def always_two(observation):
    return 2


def by_step_and_name(observation, agent):
    return int(observation[0]) if agent == "a_0" else 3


def first_legal(observation, action_mask):
    return int(np.flatnonzero(action_mask)[0])


def out_of_range(observation):
    return 7


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.space, self.layer = space, nn.Linear(flat_width(space), 6)

    def forward(self, observation):
        return self.layer(flatten(self.space, observation)).tanh()


class Talking(nn.Module):
    """Each agent hears its group's mean, and has a memory that does not start at zero."""

    def __init__(self, spec):
        super().__init__()
        self.slots, self.head = len(spec.agents), nn.Linear(spec.features, spec.outputs)

    def initial_memory(self, batch):
        return {"total": torch.ones(batch, self.slots, 1)}

    def forward(self, inputs, memory):
        x = inputs.features - inputs.features.mean(2, keepdim=True)
        total = memory["total"] + x[0, ..., :1]
        return self.head(x * total), {"total": total}
