"""From a rollout to what each network trains on: advantages and value targets."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mappo.algorithm.advantages import gae, standardize
from mappo.algorithm.rollout import Rollout
from mappo.config.keys import PPOConfig
from mappo.models.inputs import CriticInputs, Inputs
from mappo.models.moments import masked_moments
from mappo.models.networks import Networks
from mappo.models.players import Decisions
from mappo.system.ranks import ALONE, Ranks
from mappo.trees import Tree

TINY_REWARD = 0.01


@dataclass(frozen=True)
class ActorBatch:
    inputs: Inputs  # [T, B, A, ...]
    old: Decisions  # [T, B, A, ...] of the policy that collected
    advantage: Tensor  # [T, B, A]
    memory: Tree  # [chunks, B, A, ...] at each chunk's first step
    old_log_std: Tensor | None


@dataclass(frozen=True)
class CriticBatch:
    inputs: CriticInputs  # [T, B, ...]
    old_values: dict[str, Tensor]  # [T, B, A] what the critic returned at collection
    targets: dict[str, Tensor]  # [T, B, A] in the critic's standardised units
    memory: Tree  # [chunks, B, ...] at each chunk's first step


@dataclass(frozen=True)
class Batch:
    actors: dict[str, ActorBatch]
    critic: CriticBatch


@torch.no_grad()
def make_batch(
    rollout: Rollout, networks: Networks, config: PPOConfig, ranks: Ranks = ALONE
) -> tuple[Batch, dict[str, Tensor]]:
    """Also updates the value normaliser, and reports how well the critic did."""
    inputs = _without_unread_trees(rollout.inputs, networks)
    actors, old_values, targets, metrics = {}, {}, {}, {}
    for name in networks.trained:
        group, outcome = inputs.groups[name], rollout.outcomes[name]
        values, final_values = rollout.values[name], rollout.final_values[name]
        normalizer = networks.value_moments[name]
        old_values[name] = normalizer(values[:-1])
        if config.normalize_values:
            # Until returns have shown a spread, values are of order 1 and would drown tiny rewards.
            drown = (normalizer.scale == 1) & (outcome.reward.abs().amax() < TINY_REWARD)
            values, final_values = (
                x.where(~drown, normalizer.shift) for x in (values, final_values)
            )

        advantage = gae(outcome, group.live, values, final_values, config.gamma, config.gae_lambda)
        returns = advantage + values[:-1]
        both = torch.stack([advantage.flatten(), returns.flatten()], 1)
        error, total = masked_moments(both, group.live.flatten(), ranks)[2]
        metrics[f"explained_variance/{name}"] = torch.where(total > 0, 1 - error / total, 0.0)

        if config.normalize_values:
            normalizer.update(returns, group.live, ranks)
        targets[name] = normalizer(returns)
        if config.normalize_advantages:
            advantage = standardize(advantage, group.acting, ranks)
        actors[name] = ActorBatch(
            replace(group, action=None),  # the actions are an input of the critic alone
            rollout.decisions[name],
            advantage,
            rollout.actor_memory[name],
            networks.players[name].log_std(),
        )
    return Batch(actors, CriticBatch(inputs, old_values, targets, rollout.critic_memory)), metrics


def _without_unread_trees(inputs: CriticInputs, networks: Networks) -> CriticInputs:
    """The built-in models read one feature vector, so minibatches need not gather every leaf."""
    groups = {
        name: group if networks.players[name].reads_tree else replace(group, observation=None)
        for name, group in inputs.groups.items()
    }
    return replace(inputs, groups=groups, state=inputs.state if networks.reads_state_tree else None)
