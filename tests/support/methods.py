"""Callbacks that change what is learned, and that a resume must therefore keep."""

import numpy as np
import torch
from torch import nn

import mappo

HERE = "tests.support.methods"


class Bonus(mappo.Callback):
    """Keeps a state of every kind: a count, a random stream, a network and its optimiser."""

    def __init__(self, weight=0.1):
        self.weight, self.seen, self.rng = weight, 0, np.random.default_rng(0)
        self.model = nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)

    def on_rollout(self, trainer, rollout):
        reward = rollout.outcomes["agent"].reward
        error = (self.model(reward[..., None])[..., 0] - 1).square()
        self.optimizer.zero_grad()
        error.mean().backward()
        self.optimizer.step()
        self.seen += 1
        reward.add_(self.weight * error.detach() * self.rng.random() / self.seen)

    def on_update(self, trainer, metrics):
        metrics["seen"] = self.seen

    def state_dict(self):
        parts = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return parts | {"seen": self.seen, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.seen, self.rng.bit_generator.state = state["seen"], state["rng"]


def peak(trainer, metrics, at=2):
    metrics["peak"] = -abs(trainer.counters.updates - at)


def stop(trainer, metrics):
    if trainer.counters.updates == 2:
        trainer.stop()
