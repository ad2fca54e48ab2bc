"""What each network does in an update: a backward pass over a block, and an optimiser step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from mappo.algorithm import losses
from mappo.algorithm.batch import Batch
from mappo.algorithm.optimizer import Optimizer
from mappo.algorithm.schedules import Rates
from mappo.algorithm.tally import Tally, weighted
from mappo.config.keys import PPOConfig
from mappo.models.distribution import Action, Distribution
from mappo.models.inputs import CriticInputs, Inputs
from mappo.models.networks import Networks
from mappo.models.players import GroupPolicy
from mappo.trees import Tree

LOG_RATIO_LIMIT = 20.0  # far past any clip range, and far short of overflow

Rows = Tree  # what a backward pass worked out for each row, from which its metrics are made


@dataclass(frozen=True)
class ActorPass:
    """One group's forward pass over one minibatch, for a loss term of your own."""

    group: str
    actor: torch.nn.Module
    inputs: Inputs
    distribution: Distribution  # `.outputs` is what the actor returned
    action: Action
    log_prob: Tensor  # [T, B, A]
    advantage: Tensor  # [T, B, A]
    mask: Tensor  # [T, B, A] the rows that count


@dataclass(frozen=True)
class CriticPass:
    """The critic's forward pass over one minibatch, for one group, in standardised units."""

    group: str
    critic: torch.nn.Module
    inputs: CriticInputs
    value: Tensor  # [T, B, A]
    target: Tensor  # [T, B, A]
    mask: Tensor  # [T, B, A] the rows that count


class ActorLearner:
    def __init__(
        self,
        group: str,
        policy: GroupPolicy,
        config: PPOConfig,
        optimizer: Optimizer,
        terms: Sequence[Callable[[ActorPass], Tensor]],
    ) -> None:
        self.group, self.policy, self.config = group, policy, config
        self.optimizer, self.terms = optimizer, terms
        self.kl_weight = optimizer.mean.new_tensor(config.kl_penalty)
        self.lr_share = optimizer.mean.new_ones(())

    def backward(self, block: Batch, rates: Rates) -> tuple[Tensor, Rows]:
        name, policy, targets = self.group, self.policy, block.targets[self.group]
        old, advantage = targets.old, targets.advantage
        inputs = replace(block.inputs.groups[name], action=None)  # that is for the critic alone
        distribution, _ = policy(inputs, block.actor_memory[name])
        log_prob, entropy = distribution.log_prob_and_entropy(old.action)
        log_ratio = hardtanh(log_prob - old.log_prob, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        surrogate = losses.policy_loss(log_ratio, advantage, self.config.clip)
        loss, kl = surrogate + -rates.entropy * entropy, None
        if old.outputs is not None:
            runs, log_std = policy.codec.runs, block.log_std[name]
            kl = Distribution(old.outputs, inputs.action_mask, runs, log_std).kl(distribution)
            loss = loss + self.kl_weight * kl
        mask = block.counted(inputs.acting)
        for term in self.terms:
            results = (distribution, old.action, log_prob, advantage, mask)
            loss = loss + term(ActorPass(name, policy.actor, inputs, *results))
        weight = mask.flatten().float()
        gradient = self.optimizer.gradient(loss.flatten().dot(weight), weight.sum())
        return gradient, (surrogate, entropy, kl, log_ratio, weight)

    @torch.no_grad()
    def measure(self, rows: Rows) -> Tally:
        name, (surrogate, entropy, kl, log_ratio, weight) = self.group, rows
        metrics = {
            f"policy_loss/{name}": surrogate,
            f"entropy/{name}": entropy,
            f"kl/{name}": losses.approximate_kl(log_ratio) if kl is None else kl,
            f"clip_fraction/{name}": (log_ratio.exp() - 1).abs() > self.config.clip,
        }
        return weighted(metrics, weight)

    def step(self, rates: Rates) -> Tally:
        norm = self.optimizer.step(rates.lr * self.lr_share if self.config.lr_kl else rates.lr)
        return {(f"grad_norm/{self.group}",): torch.stack([norm, torch.ones_like(norm)])}

    def adapt(self, kl: Tensor) -> dict[str, Tensor]:
        """PolicyStep what follows the KL, for the next update."""
        config, moved = self.config, {}
        if config.kl_penalty:
            weight = losses.adapt_kl_penalty(self.kl_weight, kl, config.kl_penalty_target)
            moved[f"kl_penalty/{self.group}"] = self.kl_weight.copy_(weight)
        if config.lr_kl:
            share = losses.adapt_lr_share(self.lr_share, kl, config.lr_kl)
            moved[f"lr_share/{self.group}"] = self.lr_share.copy_(share)
        return moved


class CriticLearner:
    def __init__(
        self,
        networks: Networks,
        config: PPOConfig,
        optimizer: Optimizer,
        terms: Sequence[Callable[[CriticPass], Tensor]],
    ) -> None:
        self.networks, self.config, self.optimizer, self.terms = networks, config, optimizer, terms

    def backward(self, block: Batch, rates: Rates) -> tuple[Tensor, Rows]:
        values, _ = self.networks.values(block.inputs, block.critic_memory)
        sums, counts, rows = [], [], {}
        for name, targets in block.targets.items():
            value, clip, delta = values[name], self.config.value_clip, self.config.huber_delta
            loss = losses.value_loss(value, targets.value, targets.target, clip, delta)
            mask = block.counted(block.inputs.groups[name].live)
            weight = mask.flatten().float()
            rows[name] = loss, weight
            for term in self.terms:
                results = (value, targets.target, mask)
                loss = loss + term(CriticPass(name, self.networks.critic, block.inputs, *results))
            sums.append(loss.flatten().dot(weight))
            counts.append(weight.sum())
        return self.optimizer.gradient(sum(sums[1:], sums[0]), sum(counts[1:], counts[0])), rows

    @torch.no_grad()
    def measure(self, rows: Rows) -> Tally:
        tally = Tally()
        for name, (loss, weight) in rows.items():
            tally |= weighted({f"value_loss/{name}": loss}, weight)
        return tally

    def step(self, rates: Rates) -> Tally:
        norm = self.optimizer.step(rates.critic_lr)
        return {("critic_grad_norm",): torch.stack([norm, torch.ones_like(norm)])}


NetworkLearner = ActorLearner | CriticLearner
