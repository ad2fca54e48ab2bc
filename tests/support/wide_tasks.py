"""A task whose observations and state have wide one-hots."""

from dataclasses import replace

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from mappo import EnvSpec, Outcome, TimeStep
from tests.support.small_tasks import Task, group


class Words(Task):
    """Each agent sees one of eight words from a large vocabulary. Naming its parity pays 1."""

    def __init__(self, num_envs, device, size=300, mixed=True):
        super().__init__(num_envs, device, size=size, mixed=mixed)
        space = Discrete(size, start=5)
        if mixed:
            space = Dict(word=space, pair=MultiDiscrete([3, 40]), noise=Box(0, 1, (2,)))
        self.spec = EnvSpec(group("agent", 2, space, Discrete(2)), Discrete(size))
        self.word = torch.zeros(num_envs, 2, dtype=torch.long, device=device)

    def step(self, actions):
        """Changes its tensors in place, as a graph needs."""
        over = self.each(self.age == 0)
        outcome = Outcome((actions["agent"] == self.word % 2).float(), over, ~over, ~over)
        return TimeStep(self.view(), {"agent": outcome})

    def observe(self):
        self.word.copy_(8 * self.random(2))
        word = 5 + self.word * (self.size // 8)
        if not self.mixed:
            return {"agent": word}
        pair = (3 * self.random(2, 2)).long()
        return {"agent": {"noise": self.random(2, 2), "pair": pair, "word": word}}

    def state(self):
        return self.word[:, 0] * 8 + self.word[:, 1]


class Glimpses(Words):
    """The first agent is often not observed, and then does not act."""

    fits_cuda_graph = True

    def view(self):
        view = super().view()
        seen = (self.random(2) < 0.6) | (torch.arange(2, device=self.device) > 0)
        slots = replace(view.groups["agent"], observed=seen, acting=seen)
        return replace(view, groups={"agent": slots})
