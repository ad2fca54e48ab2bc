"""Single updates with no run folder, and ways to look into them."""

from statistics import fmean

import torch
from torch import nn

import mappo
from mappo.trees import tree_map


def take_step(optimizer, loss_sum, rows, lr):
    optimizer.gradient_sum += optimizer.gradient(loss_sum, torch.tensor(float(rows)))
    return optimizer.step(lr)


def run(trainer, updates):
    """Each update's metrics. No run folder is written."""
    return [trainer.loop.step() for _ in range(updates)]


def final(history, name):
    return fmean(metrics[name] for metrics in history[-3:])


def collect(trainer):
    """One update. Returns a copy of its rollout."""
    kept = []
    trainer.loop.step(lambda rollout: kept.append(copied(rollout)))
    return kept[0]


def copied(tree):
    return tree_map(lambda x: x.detach().clone() if torch.is_tensor(x) else x, tree)


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


class Passes(mappo.Callback):
    """Keeps what the update computed, by group and minibatch."""

    def __init__(self):
        self.actor, self.critic = {}, {}

    def actor_loss(self, batch):
        self.actor.setdefault(batch.group, []).append(copied(batch))

    def critic_loss(self, batch):
        self.critic.setdefault(batch.group, []).append(copied(batch))


class StandIn(nn.Module):
    """A critic whose value is the first number of each agent's observation."""

    def __init__(self, spec):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, inputs, memory):
        return {k: g.observation[..., 0] + 0 * self.unused for k, g in inputs.groups.items()}
