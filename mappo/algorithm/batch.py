"""From a rollout to what the update trains on: advantages and value targets."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mappo.algorithm.advantages import gae, standardize
from mappo.algorithm.minibatches import Block
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.teams import Teams
from mappo.config.keys import PPOConfig
from mappo.models.inputs import CriticInputs
from mappo.models.moments import masked_moments
from mappo.models.networks import Networks
from mappo.models.players import Decisions
from mappo.system.ranks import ALONE, Ranks
from mappo.trees import Tree


@dataclass(frozen=True)
class Targets:
    """One trained group's side of the batch."""

    old: Decisions
    advantage: Tensor  # [T, B, A]
    value: Tensor  # [T, B, A] what the critic returned at collection
    target: Tensor  # [T, B, A] in the critic's standardised units


@dataclass(frozen=True)
class Batch:
    inputs: CriticInputs
    targets: dict[str, Targets]
    actor_memory: dict[str, Tree]
    critic_memory: Tree
    log_std: dict[str, Tensor | None]  # at collection
    valid: Tensor | None = None  # [T, B, 1] false on a minibatch's padding, if it has any

    def counted(self, mask: Tensor) -> Tensor:
        return mask if self.valid is None else mask & self.valid

    def gather(self, block: Block) -> "Batch":
        inputs, targets = block.steps((self.inputs, self.targets))
        memories = block.memory((self.actor_memory, self.critic_memory))
        return Batch(
            inputs, targets, *memories, self.log_std, block.valid if block.padded else None
        )


@torch.no_grad()
def make_batch(
    rollout: Rollout,
    networks: Networks,
    config: PPOConfig,
    teams: Teams | None = None,
    ranks: Ranks = ALONE,
    keep_trees: bool = False,
) -> tuple[Batch, dict[str, Tensor]]:
    """Also moves the value normaliser on, and reports how well the critic did."""
    outcomes = teams.share_rewards(rollout.outcomes) if teams else rollout.outcomes
    targets, metrics = {}, {}
    for name in networks.trained:
        group, values = rollout.inputs.groups[name], rollout.values[name]
        advantage = gae(
            outcomes[name],
            group.live,
            values,
            rollout.final_values[name],
            config.gamma,
            config.gae_lambda,
        )
        returns = advantage + values[:-1]
        both = torch.stack([advantage.flatten(), returns.flatten()], 1)
        error, total = masked_moments(both, group.live.flatten(), ranks)[2]
        metrics[f"explained_variance/{name}"] = torch.where(total > 0, 1 - error / total, 0.0)

        moments = networks.value_moments[name]
        value = moments(values[:-1])
        if config.normalize_values:
            moments.update(returns, group.live, ranks)
        if config.normalize_advantages:
            advantage = standardize(advantage, group.acting, ranks)
        targets[name] = Targets(rollout.decisions[name], advantage, value, moments(returns))

    inputs = rollout.inputs if keep_trees else _without_unread_trees(rollout.inputs, networks)
    log_std = {name: networks.players[name].log_std() for name in networks.trained}
    return Batch(inputs, targets, rollout.actor_memory, rollout.critic_memory, log_std), metrics


def _without_unread_trees(inputs: CriticInputs, networks: Networks) -> CriticInputs:
    """So that a minibatch gathers one feature vector, however many leaves the space has."""
    groups = {
        name: group if networks.players[name].reads_tree else replace(group, observation=None)
        for name, group in inputs.groups.items()
    }
    return replace(inputs, groups=groups, state=inputs.state if networks.reads_state_tree else None)
