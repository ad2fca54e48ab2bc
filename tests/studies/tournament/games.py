"""One-move games and scripts whose results can be worked out by hand."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from mappo import EnvSpec, Outcome, Slots, TimeStep, View
from mappo.groups import auto_groups

HERE = "tests.studies.tournament.games"


class Numbers:
    """Each agent names 0, 1 or 2 at once, and `rule` pays them. It sees its own place."""

    def __init__(self, num_envs, device, rule="higher", agents=("p_0", "p_1"), edge=0.0):
        self.num_envs, self.pay, self.edge = num_envs, RULES[rule], edge
        self.spec = EnvSpec(auto_groups(dict.fromkeys(agents, (Box(0, 9, (1,)), Discrete(3)))))
        self.sizes = {name: len(group.agents) for name, group in self.spec.groups.items()}

    def reset(self, seed):
        return self.view()

    def view(self):
        places = torch.arange(sum(self.sizes.values()), dtype=torch.float32)
        seen = self.split(places.expand(self.num_envs, -1))
        slots = {k: Slots.everyone(x[..., None], x >= 0) for k, x in seen.items()}
        return View(slots, torch.ones(self.num_envs, dtype=torch.bool))

    def step(self, actions):
        reward = self.pay(torch.cat([actions[name] for name in self.sizes], 1).float())
        reward[:, 0] += self.edge
        over = self.split(torch.ones_like(reward, dtype=torch.bool))
        outcomes = {
            k: Outcome(x, over[k], ~over[k], ~over[k]) for k, x in self.split(reward).items()
        }
        return TimeStep(self.view(), outcomes)

    def split(self, x):
        return dict(zip(self.sizes, x.split(list(self.sizes.values()), 1), strict=True))


def in_turn(stakes, x):
    """`[B, 1]`: one of the stakes for each environment."""
    return torch.tensor(stakes)[torch.arange(len(x)) % len(stakes), None]


RULES = {
    "higher": lambda x: x * x.shape[1] - x.sum(1, keepdim=True),  # with two: mine minus theirs
    "cycle": lambda x: (x - x.flip(1) + 1) % 3 - 1,  # rock, paper, scissors
    "sum": lambda x: x.sum(1, keepdim=True).repeat(1, x.shape[1]),
    "own": lambda x: x,
    "mostly shared": lambda x: (3 * x + x.flip(1)) / 4,
    "one in five": lambda x: (x - x.flip(1)).sign() * in_turn([1, 0, 0, 0, 0], x),
    "goals": lambda x: (x - x.flip(1)).sign() * in_turn([3, 1, 0, 0, -2], x),
    "broken": lambda x: x / 0 * 0,
}


def zero(observation):
    return 0


def one(observation):
    return 1


def two(observation):
    return 2


def by_place(observation):
    """2 in the first place, and otherwise 0."""
    return 2 * int(observation[0] == 0)


def last_legal(observation, action_mask):
    return int(np.flatnonzero(action_mask)[-1])


def centre_or_last(observation, action_mask):
    return 4 if action_mask[4] else last_legal(observation, action_mask)
