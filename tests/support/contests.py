"""Small competitive tensor tasks."""

import torch
from gymnasium.spaces import Discrete

from mappo import EnvSpec
from tests.support.small_tasks import Task, group


class Duel(Task):
    """Two agents play for some steps. `payoff[a, b]` goes to the first, at the second's cost."""

    spec = EnvSpec(group("agent", 2, Discrete(2), Discrete(3)))
    payoff = ((0, -1, -1), (1, 0, -1), (1, 1, 0))  # the higher number wins

    def observe(self):
        return {"agent": self.each(self.age.long() * 0)}

    def pay(self, actions):
        won = torch.tensor(self.payoff)[actions["agent"][:, 0], actions["agent"][:, 1]]
        return {"agent": torch.stack([won, -won], 1)}


def duel(**settings):
    return lambda num_envs, device: Duel(num_envs, device, **settings)


def lowest(observation):
    return 0


def highest(observation):
    return 2
