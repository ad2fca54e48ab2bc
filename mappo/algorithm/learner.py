"""The PPO update."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from mappo.algorithm import losses
from mappo.algorithm.batch import Batch, make_batch
from mappo.algorithm.chunks import Block, Chunking
from mappo.algorithm.optimizer import Optimizer
from mappo.algorithm.precision import tensor_cores
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.schedules import Rates
from mappo.algorithm.teams import Teams
from mappo.config.keys import PPOKeys
from mappo.models.distribution import Action, Distribution
from mappo.models.inputs import CriticInputs, Inputs
from mappo.models.networks import Networks
from mappo.models.players import GroupPolicy
from mappo.ranks import ALONE, Ranks

LOG_RATIO_LIMIT = 20.0  # far past any clip range, and far short of overflow

Tally = dict[str, list[Tensor]]  # by metric, a [sum, count] from each block or optimiser step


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


class Learner:
    def __init__(
        self,
        networks: Networks,
        keys: PPOKeys,
        chunking: Chunking,
        generator: torch.Generator,
        teams: Teams | None = None,
        ranks: Ranks = ALONE,
        actor_terms: Sequence[Callable[[ActorPass], Tensor]] = (),
        critic_terms: Sequence[Callable[[CriticPass], Tensor]] = (),
        tf32: bool | None = None,
    ) -> None:
        self.networks, self.keys, self.chunking = networks, keys, chunking
        self.generator, self.teams, self.ranks, self.tf32 = generator, teams, ranks, tf32
        self.actor_terms, self.critic_terms = actor_terms, critic_terms
        self.policies: dict[str, GroupPolicy] = {k: networks.players[k] for k in networks.trained}
        settings = (keys.adam_eps, keys.max_grad_norm, ranks, keys.optimizer == "muon")
        self.optimizers = {
            name: Optimizer(policy.parameters(), *settings)
            for name, policy in self.policies.items()
        }
        self.critic_optimizer = Optimizer(networks.critic.parameters(), *settings)
        self.kl_weights = {
            name: torch.tensor(keys.kl_penalty, device=generator.device) for name in self.policies
        }
        self.lr_shares = {name: torch.ones((), device=generator.device) for name in self.policies}

    def update(self, rollout: Rollout, rates: Rates) -> dict[str, Tensor]:
        """Train on one rollout. The metrics stay on the device and describe the last epoch."""
        keys, keep_trees = self.keys, bool(self.actor_terms or self.critic_terms)
        batch, metrics = make_batch(
            rollout, self.networks, keys, self.teams, self.ranks, keep_trees
        )
        groups = list(self.policies)
        for epoch, minibatches in enumerate(self._epochs(batch), 1):
            tally: Tally | None = {} if epoch == keys.epochs or keys.target_kl else None
            with tensor_cores(self.tf32):
                for blocks in minibatches:
                    self._minibatch(blocks, groups, rates, tally)
            metrics |= self._means(tally) if tally else {}
            if keys.target_kl is not None:
                kls = torch.stack([metrics[f"kl/{name}"] for name in groups]).tolist()
                groups = [g for g, kl in zip(groups, kls, strict=True) if kl <= keys.target_kl]
                if not groups:
                    break
        metrics |= self._adapt(metrics)
        # Only now: until here the models had to see observations as they did when acting.
        self.networks.learn_statistics(rollout.inputs, self.ranks)
        return metrics | {"optimizer_steps": self.critic_optimizer.steps}

    def _minibatch(
        self, blocks: Iterable[Batch], groups: list[str], rates: Rates, tally: Tally | None
    ) -> None:
        for block in blocks:
            for name in groups:
                self._actor_pass(name, block, rates, tally)
            self._critic_pass(block, tally)
        norms = {}
        for name in groups:
            lr = rates.lr * self.lr_shares[name] if self.keys.lr_kl else rates.lr
            norms[f"grad_norm/{name}"] = self.optimizers[name].step(lr)
        norms["critic_grad_norm"] = self.critic_optimizer.step(rates.critic_lr)
        if tally is not None:
            _count(tally, norms, torch.ones_like(norms["critic_grad_norm"]).view(1))

    def _actor_pass(self, name: str, block: Batch, rates: Rates, tally: Tally | None) -> None:
        policy, targets = self.policies[name], block.targets[name]
        old, advantage = targets.old, targets.advantage
        inputs = replace(block.inputs.groups[name], action=None)  # that is for the critic alone
        distribution, _ = policy(inputs, block.actor_memory[name])
        log_prob, entropy = distribution.log_prob_and_entropy(old.action)
        log_ratio = hardtanh(log_prob - old.log_prob, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        surrogate = losses.policy_loss(log_ratio, advantage, self.keys.clip)
        loss, kl = surrogate + -rates.entropy * entropy, None
        if old.outputs is not None:
            runs, log_std = policy.codec.runs, block.log_std[name]
            kl = Distribution(old.outputs, inputs.action_mask, runs, log_std).kl(distribution)
            loss = loss + self.kl_weights[name] * kl
        mask = block.counted(inputs.acting)
        for term in self.actor_terms:
            results = (distribution, old.action, log_prob, advantage, mask)
            loss = loss + term(ActorPass(name, policy.actor, inputs, *results))
        weight = mask.flatten().float()
        self.optimizers[name].accumulate(loss.flatten().dot(weight), weight.sum())
        if tally is not None:
            log_ratio = log_ratio.detach()
            rows = {
                f"policy_loss/{name}": surrogate,
                f"entropy/{name}": entropy,
                f"kl/{name}": losses.approximate_kl(log_ratio) if kl is None else kl,
                f"clip_fraction/{name}": (log_ratio.exp() - 1).abs() > self.keys.clip,
            }
            _count(tally, rows, weight)

    def _critic_pass(self, block: Batch, tally: Tally | None) -> None:
        values, _ = self.networks.values(block.inputs, block.critic_memory)
        sums, counts = [], []
        for name, targets in block.targets.items():
            value, clip, delta = values[name], self.keys.value_clip, self.keys.huber_delta
            loss = losses.value_loss(value, targets.value, targets.target, clip, delta)
            mask = block.counted(block.inputs.groups[name].live)
            weight = mask.flatten().float()
            if tally is not None:
                _count(tally, {f"value_loss/{name}": loss}, weight)
            for term in self.critic_terms:
                results = (value, targets.target, mask)
                loss = loss + term(CriticPass(name, self.networks.critic, block.inputs, *results))
            sums.append(loss.flatten().dot(weight))
            counts.append(weight.sum())
        self.critic_optimizer.accumulate(sum(sums[1:], sums[0]), sum(counts[1:], counts[0]))

    def _adapt(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Move what follows the KL, for the next update."""
        keys, moved = self.keys, {}
        for name in self.policies:
            kl, weight, share = metrics[f"kl/{name}"], self.kl_weights[name], self.lr_shares[name]
            if keys.kl_penalty:
                weight.copy_(losses.adapt_kl_penalty(weight, kl, keys.kl_penalty_target))
                moved[f"kl_penalty/{name}"] = weight
            if keys.lr_kl:
                moved[f"lr_share/{name}"] = share.copy_(
                    losses.adapt_lr_share(share, kl, keys.lr_kl)
                )
        return moved

    def _epochs(self, batch: Batch) -> Iterator[list[Iterable[Batch]]]:
        """Each epoch's minibatches. A block is gathered only when its turn comes."""
        minibatches: list[Iterable[Batch]] = []
        for _ in range(self.keys.epochs):
            if not (minibatches and self.chunking.in_order):  # that one is the same every time
                minibatches = [
                    [_gather(batch, blocks[0])]
                    if self.chunking.in_order
                    else (_gather(batch, block) for block in blocks)
                    for blocks in self.chunking.epoch(self.generator)
                ]
            yield minibatches

    def _means(self, tally: Tally) -> dict[str, Tensor]:
        totals = self.ranks.sum(torch.stack([torch.stack(x).sum(0) for x in tally.values()]))
        return dict(zip(tally, totals[:, 0] / totals[:, 1].clamp(min=1), strict=True))

    def state(self) -> dict[str, object]:
        """The live tensors that a checkpoint holds."""
        return {
            "actors": {name: optimizer.state() for name, optimizer in self.optimizers.items()},
            "critic": self.critic_optimizer.state(),
            "kl_weights": self.kl_weights,
            "lr_shares": self.lr_shares,
        }


def _gather(batch: Batch, block: Block) -> Batch:
    inputs, targets = block.steps((batch.inputs, batch.targets))
    memories = block.memory((batch.actor_memory, batch.critic_memory))
    return Batch(inputs, targets, *memories, batch.log_std, block.valid if block.padded else None)


@torch.no_grad()
def _count(tally: Tally, rows: dict[str, Tensor], weight: Tensor) -> None:
    sums = torch.stack([x.flatten().float() for x in rows.values()]) @ weight
    pairs = torch.stack([sums, weight.sum().expand_as(sums)], 1)
    for name, pair in zip(rows, pairs, strict=True):
        tally.setdefault(name, []).append(pair)
