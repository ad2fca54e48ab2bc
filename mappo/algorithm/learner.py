"""The PPO update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mappo.algorithm import losses
from mappo.algorithm.batch import Batch, Targets, make_batch
from mappo.algorithm.chunks import Block, Chunking
from mappo.algorithm.optimizer import Optimizer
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
    ) -> None:
        self.networks, self.keys, self.chunking = networks, keys, chunking
        self.generator, self.teams, self.ranks = generator, teams, ranks
        self.actor_terms, self.critic_terms = actor_terms, critic_terms
        self.policies: dict[str, GroupPolicy] = {k: networks.players[k] for k in networks.trained}
        settings = (keys.adam_eps, keys.max_grad_norm, ranks)
        self.optimizers = {
            k: Optimizer(p.parameters(), *settings) for k, p in self.policies.items()
        }
        self.critic_optimizer = Optimizer(networks.critic.parameters(), *settings)
        self.kl_weights = {
            name: torch.tensor(keys.kl_penalty, device=generator.device) for name in self.policies
        }

    def update(self, rollout: Rollout, rates: Rates) -> dict[str, Tensor]:
        """Train on one rollout. The metrics stay on the device and describe the last epoch."""
        keep_trees = bool(self.actor_terms or self.critic_terms)
        batch, metrics = make_batch(
            rollout, self.networks, self.keys, self.teams, self.ranks, keep_trees
        )
        groups = list(self.policies)
        for _ in range(self.keys.epochs):
            metrics |= self._epoch(batch, groups, rates)
            if self.keys.target_kl is not None:
                kls = torch.stack([metrics[f"kl/{name}"] for name in groups]).tolist()
                groups = [g for g, kl in zip(groups, kls, strict=True) if kl <= self.keys.target_kl]
                if not groups:
                    break
        if self.keys.kl_penalty:
            for name, weight in self.kl_weights.items():
                kl, target = metrics[f"kl/{name}"], self.keys.kl_penalty_target
                weight.copy_(losses.adapt_kl_penalty(weight, kl, target))
                metrics[f"kl_penalty/{name}"] = weight
        # Only now: until here the models had to see observations as they did when acting.
        self.networks.learn_statistics(rollout.inputs, self.ranks)
        return metrics | {"optimizer_steps": self.critic_optimizer.steps}

    def _epoch(self, batch: Batch, groups: list[str], rates: Rates) -> dict[str, Tensor]:
        actor_sums: dict[str, list[Tensor]] = {name: [] for name in groups}
        actor_norms: dict[str, list[Tensor]] = {name: [] for name in groups}
        critic_sums, critic_norms = [], []
        for minibatch in self.chunking.epoch(self.generator):
            for block in minibatch:
                inputs, targets = block.steps((batch.inputs, batch.targets))
                for name in groups:
                    sums = self._actor_pass(name, batch, block, inputs.groups[name], targets, rates)
                    actor_sums[name].append(sums)
                critic_sums.append(self._critic_pass(batch, block, inputs, targets))
            for name in groups:
                actor_norms[name].append(self.optimizers[name].step(rates.lr))
            critic_norms.append(self.critic_optimizer.step(rates.critic_lr))

        metrics = {"critic_grad_norm": torch.stack(critic_norms).mean()}
        for name, loss in zip(self.policies, self._means(critic_sums), strict=True):
            metrics[f"value_loss/{name}"] = loss[0]
        for name in groups:
            names = [f"{kind}/{name}" for kind in ("policy_loss", "entropy", "kl", "clip_fraction")]
            metrics |= dict(zip(names, self._means(actor_sums[name]), strict=True))
            metrics[f"grad_norm/{name}"] = torch.stack(actor_norms[name]).mean()
        return metrics

    def _actor_pass(
        self,
        name: str,
        batch: Batch,
        block: Block,
        inputs: Inputs,
        targets: dict[str, Targets],
        rates: Rates,
    ) -> Tensor:
        """Accumulate one group's gradient. Returns the sums of its metrics, then their count."""
        policy, old, advantage = self.policies[name], targets[name].old, targets[name].advantage
        inputs = replace(inputs, action=None)  # only the critic may see the current actions
        distribution, _ = policy(inputs, block.memory(batch.actor_memory[name]))
        log_prob, entropy = distribution.log_prob(old.action), distribution.entropy()
        log_ratio = (log_prob - old.log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        surrogate = losses.policy_loss(log_ratio, advantage, self.keys.clip)
        loss = surrogate - rates.entropy * entropy
        if old.outputs is None:
            kl = losses.approximate_kl(log_ratio.detach())
        else:
            runs, log_std = policy.codec.runs, batch.log_std[name]
            kl = Distribution(old.outputs, inputs.action_mask, runs, log_std).kl(distribution)
            loss = loss + self.kl_weights[name] * kl
        mask = inputs.acting & block.valid
        for term in self.actor_terms:
            loss = loss + term(
                ActorPass(
                    name, policy.actor, inputs, distribution, old.action, log_prob, advantage, mask
                )
            )
        weight = mask.flatten().float()
        count = weight.sum()
        self.optimizers[name].accumulate(loss.flatten() @ weight, count)
        with torch.no_grad():
            clipped = (log_ratio.exp() - 1).abs() > self.keys.clip
            rows = torch.stack([surrogate, entropy, kl, clipped.float()]).flatten(1)
            return torch.cat([rows @ weight, count[None]])

    def _critic_pass(
        self, batch: Batch, block: Block, inputs: CriticInputs, targets: dict[str, Targets]
    ) -> Tensor:
        """Accumulate the critic's gradient. Returns each group's summed loss and its count."""
        values, _ = self.networks.values(inputs, block.memory(batch.critic_memory))
        sums = []
        for name, group in targets.items():
            loss = losses.value_loss(
                values[name], group.value, group.target, self.keys.value_clip, self.keys.huber_delta
            )
            mask = inputs.groups[name].live & block.valid
            for term in self.critic_terms:
                critic = self.networks.critic
                loss = loss + term(
                    CriticPass(name, critic, inputs, values[name], group.target, mask)
                )
            weight = mask.flatten().float()
            sums += [loss.flatten() @ weight, weight.sum()]
        self.critic_optimizer.accumulate(sum(sums[2::2], sums[0]), sum(sums[3::2], sums[1]))
        with torch.no_grad():
            return torch.stack(sums).view(-1, 2)

    def _means(self, sums: list[Tensor]) -> Tensor:
        total = self.ranks.sum(torch.stack(sums).sum(0))
        return total[..., :-1] / total[..., -1:].clamp(min=1)

    def state(self) -> dict[str, object]:
        """The live tensors that a checkpoint holds."""
        return {
            "actors": {name: optimizer.state() for name, optimizer in self.optimizers.items()},
            "critic": self.critic_optimizer.state(),
            "kl_weights": self.kl_weights,
        }
