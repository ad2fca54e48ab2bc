"""The losses of an actor and of the critic on one block of a minibatch, and their gradients."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh

from mappo.algorithm import losses
from mappo.algorithm.batch import ActorBatch, Batch, Configs, CriticBatch
from mappo.algorithm.loss_inputs import ActorPass, CriticPass, Terms, head_inputs, with_hidden
from mappo.algorithm.magnet import Magnet
from mappo.algorithm.metrics import Sums, masked_sums
from mappo.algorithm.minibatches import Block, Chunking
from mappo.algorithm.muon import hidden_weights
from mappo.algorithm.optimizer import Optimizer
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.rows import Rows, actor_rows
from mappo.algorithm.schedules import Rates
from mappo.config.keys import PPOConfig
from mappo.config.queries import resolved
from mappo.models.distribution import Distribution, Gaussian
from mappo.models.inputs import CriticInputs, Inputs
from mappo.models.networks import Networks, group_of
from mappo.models.parts import PartByPart
from mappo.models.players import Decisions, GroupPolicy
from mappo.models.replayable import replayable
from mappo.system.ranks import Ranks
from mappo.trees import Tree, tree_map

LOG_RATIO_LIMIT = 20.0  # far past any clip range, and far short of overflow
FIRST_LR_SHARE = 0.125  # no KL has been measured yet, and a new policy is quick to move
Loss = tuple[Tensor, Tensor, Sums]  # summed over rows, how many they are, and their metrics


@replayable
class CallbackLearner:
    """The parameters that callbacks own. Every network's loss terms add to their gradient."""

    def __init__(self, config: PPOConfig, device: torch.device) -> None:
        self.optimizer = Optimizer(config.adam_eps, config.max_grad_norm, device)
        self.optimizer.follow([])
        self.norm_name = "callback_grad_norm"

    def lr(self, rates: Rates) -> Tensor | float:
        return rates.lr


@replayable
class ActorLearner:
    def __init__(
        self,
        networks: Networks,
        group: str,
        config: PPOConfig,
        terms: Terms,
        owned: Optimizer,
    ) -> None:
        self.networks, self.config = networks, config
        self.optimizer = Optimizer(
            config.adam_eps, config.max_grad_norm, owned.device, owned, config.weight_decay
        )
        self.group, self.own_policy_loss, self.terms = group, terms.policy, terms.actor
        self.kl_weight = torch.full((), config.kl_penalty, device=owned.device)
        self.lr_share = torch.full((), FIRST_LR_SHARE if config.lr_kl else 1.0, device=owned.device)
        self.norm_name = f"grad_norm/{group}"
        self.magnet = None
        if config.magnet:
            self.magnet = Magnet(self.model, resolved(config.magnet_every))

    @property
    def model(self) -> GroupPolicy:
        return self.networks.players[self.group]

    @property
    def models(self) -> list[nn.Module]:
        return [self.model]

    def backward(
        self, batch: ActorBatch, block: Block, rates: Rates, measure: bool
    ) -> tuple[Tensor, Sums]:
        loss, rows, sums = self.loss(batch, block, rates, measure)
        return self.optimizer.gradient(loss, rows), sums

    def loss(
        self,
        batch: ActorBatch,
        block: Block,
        rates: Rates,
        measure: bool,
        encoded: Inputs | None = None,  # the block's inputs, if the encoder has run on them
    ) -> Loss:
        """Over the block's decisions."""
        inputs = block.steps(batch.inputs) if encoded is None else replace(encoded, encoding=None)
        old, advantage = block.steps((batch.old, batch.advantage))
        memory, mask = block.memory(batch.memory), block.without_padding(inputs.acting)
        name, clip = self.group, self.config.clip

        if own := bool(self.own_policy_loss or self.terms):
            distribution, hidden = with_hidden(self.model, encoded or inputs, memory)
        else:
            distribution, _ = self.model(encoded or inputs, memory)
        log_prob, entropy, gaussians = distribution.assess(old.action)
        log_ratio = _log_ratio(log_prob, old)
        if own:
            given = ActorPass(
                group=name,
                actor=self.model.actor,
                inputs=self.model.with_agent_id(inputs),
                distribution=distribution,
                action=old.action,
                log_prob=log_prob,
                advantage=advantage,
                mask=mask,
                old_log_prob=old.log_prob,
                memory=memory,
                hidden=hidden,
                extras=block.steps(batch.extras),
            )

        surrogate = self.own_policy_loss(given) if self.own_policy_loss else None
        if surrogate is None:
            surrogate = losses.policy_loss(log_ratio, advantage, clip)
        loss = surrogate - rates.of(name).entropy * entropy
        limits = self.model.codec.limits() if self.model.codec.means else None
        if limits is not None:
            loss = self._with_bounds(loss, gaussians, limits, rates.of(name))
        if measure or self.config.kl_penalty:
            kl = self._kl(batch, inputs, old, distribution, log_ratio)
        if self.config.kl_penalty:
            loss = loss + self.kl_weight * kl
        if self.magnet:
            magnet_kl = self.magnet.kl(distribution, inputs, memory, old.action)
            loss = loss + rates.of(name).magnet * magnet_kl
        for term in self.terms:
            loss = loss + term(given)

        weight = mask.flatten().float()
        total, rows = loss.flatten().dot(weight), weight.sum()
        if not measure:
            return total, rows, {}
        metrics = {
            f"policy_loss/{name}": surrogate,
            f"entropy/{name}": entropy,
            f"kl/{name}": kl,
            f"clip_fraction/{name}": (log_ratio.detach().exp() - 1).abs() > clip,
        }
        if limits is not None and (drawn := old.action.continuous) is not None:
            metrics[f"action_clipped/{name}"] = (drawn != drawn.clamp(*limits)).float().mean(-1)
        metrics |= {f"magnet_kl/{name}": magnet_kl} if self.magnet else {}
        return total, rows, masked_sums(metrics, weight)

    @torch.no_grad()
    def measure_kl(self, batch: ActorBatch, block: Block) -> Sums:
        """The KL from the policy that collected to the policy as it is now."""
        inputs, old = block.steps((batch.inputs, batch.old))
        distribution, _ = self.model(inputs, block.memory(batch.memory))
        log_ratio = _log_ratio(distribution.log_prob(old.action), old)
        kl = self._kl(batch, inputs, old, distribution, log_ratio)
        weight = block.without_padding(inputs.acting).flatten().float()
        return masked_sums({f"update_kl/{self.group}": kl}, weight)

    @torch.no_grad()
    def joint_log_ratio(self, batch: ActorBatch, block: Block) -> Tensor:
        """`[chunk, n]`: the log of how much likelier the group's joint action has become."""
        inputs, old = block.steps((batch.inputs, batch.old))
        distribution, _ = self.model(inputs, block.memory(batch.memory))
        log_ratio = _log_ratio(distribution.log_prob(old.action), old)
        return log_ratio.where(block.without_padding(inputs.acting), 0.0).sum(2)

    def adapt(self, kl: Tensor, rates: Rates) -> dict[str, Tensor]:
        """Set what follows the KL for the next update. It is 0 if the group never acted."""
        config, metrics, idle = self.config, {}, kl == 0
        if config.kl_penalty:
            weight = losses.adapt_kl_penalty(self.kl_weight, kl, config.kl_penalty_target)
            self.kl_weight.copy_(torch.where(idle, self.kl_weight, weight))
            metrics[f"kl_penalty/{self.group}"] = self.kl_weight
        if first_limit := resolved(config.lr_kl):
            # The limit falls with the schedule, or the share would rise to undo that.
            limit = rates.of(self.group).lr * (first_limit / config.lr)
            share = losses.adapt_lr_share(self.lr_share, kl, limit)
            self.lr_share.copy_(torch.where(idle, self.lr_share, share))
            metrics[f"lr_share/{self.group}"] = self.lr_share
        return metrics

    def rows(self, batch: Batch, chunking: Chunking, shares: int, pack: bool, ranks: Ranks) -> Rows:
        own = batch.actors[self.group]
        if self.own_policy_loss or self.terms:  # which get whole teams
            return Rows(own, chunking)
        return actor_rows(self.model, own, chunking, shares, pack=pack, ranks=ranks)

    def lr(self, rates: Rates) -> Tensor | float:
        return rates.of(self.group).lr * self.lr_share

    def find_hidden_weights(self, rollout: Rollout) -> set[Tensor]:
        inputs = replace(rollout.inputs.groups[self.group], action=None)
        inputs, memory = _first_rows(inputs, rollout.actor_memory[self.group])
        return hidden_weights(self.model, lambda: self.model(inputs, memory))

    def _with_bounds(
        self, loss: Tensor, gaussians: list[Gaussian], limits: Tensor, rates: Rates
    ) -> Tensor:
        """Past a Box's bounds all actions are alike, so the rewards cannot bring a policy back."""
        most_std, weight = self.config.entropy_max_std, self.config.bounds_penalty
        for x in gaussians:
            if most_std:
                loss = loss + rates.entropy * losses.excess_entropy(x.log_std, most_std)
            if weight:
                low, high = limits.narrow(1, x.start, x.mean.shape[-1])
                loss = loss.add(losses.bounds_loss(x.mean, low, high), alpha=weight)
        return loss

    def _kl(
        self,
        batch: ActorBatch,
        inputs: Inputs,
        old: Decisions,
        new: Distribution | PartByPart,
        log_ratio: Tensor,
    ) -> Tensor:
        """Exact if the old outputs were stored, as they are for the penalty; else an estimate."""
        if isinstance(new, PartByPart):  # the penalty follows this estimate's gradient
            return losses.approximate_kl(log_ratio)
        if old.outputs is None:
            return losses.approximate_kl(log_ratio.detach())
        runs = self.model.codec.runs
        return Distribution(old.outputs, inputs.action_mask, runs, batch.old_log_std).kl(new)


@replayable
class CriticLearner:
    def __init__(
        self,
        networks: Networks,
        config: PPOConfig,
        configs: Configs,
        terms: Terms,
        owned: Optimizer,
    ) -> None:
        self.networks, self.config = networks, config
        self.optimizer = Optimizer(
            config.adam_eps, config.max_grad_norm, owned.device, owned, config.weight_decay
        )
        self.configs, self.own_value_loss, self.terms = dict(configs), terms.value, terms.critic
        self.norm_name = "critic_grad_norm"

    @property
    def models(self) -> list[nn.Module]:
        return self.networks.critics

    def backward(
        self, batch: CriticBatch, block: Block, rates: Rates, measure: bool
    ) -> tuple[Tensor, Sums]:
        loss, rows, sums = self.loss(batch, block, rates, measure)
        return self.optimizer.gradient(loss, rows), sums

    def loss(
        self,
        batch: CriticBatch,
        block: Block,
        rates: Rates,
        measure: bool,
        encoded: CriticInputs | None = None,
    ) -> Loss:
        """Over the block's live agents."""
        inputs, targets = encoded or block.steps(batch.inputs), block.steps(batch.targets)
        own, critic = bool(self.own_value_loss or self.terms), self.networks.critic
        with head_inputs(critic if own else None) as hidden:
            values, _ = self.networks.values(inputs, block.memory(batch.memory))
        sums: Sums = {}
        totals, counts = [], []
        for name, target in targets.items():
            group, value = group_of(name), values[name]
            clip, delta = self.configs[group].value_clip, self.configs[group].huber_delta
            old_value = block.steps(batch.old_values[name]) if own or clip else None
            mask = block.without_padding(inputs.groups[group].live)
            weight, loss, terms = mask.flatten().float(), None, []
            if name == group:  # a further value head adds no rows, and takes no user's loss
                counts.append(weight.sum())
            if name == group and own:
                assert old_value is not None
                extras, seen = (
                    block.steps(batch.extras[name]),
                    hidden[0].float() if hidden else None,
                )
                given = CriticPass(
                    name, critic, inputs, value, target, mask, extras, old_value, seen
                )
                loss = self.own_value_loss(given) if self.own_value_loss else None
                terms = [term(given) for term in self.terms]
            if loss is None:
                loss = losses.value_loss(value, old_value, target, clip, delta)
            sums |= masked_sums({f"value_loss/{name}": loss}, weight) if measure else {}
            loss = sum(terms, loss)
            totals.append(loss.flatten().dot(weight))
        return sum(totals[1:], totals[0]), sum(counts[1:], counts[0]), sums

    def rows(self, batch: Batch, chunking: Chunking, shares: int, pack: bool, ranks: Ranks) -> Rows:
        """It never splits a team, since each value may depend on every agent."""
        return Rows(batch.critic, chunking)

    def lr(self, rates: Rates) -> Tensor | float:
        return rates.critic_lr

    def find_hidden_weights(self, rollout: Rollout) -> set[Tensor]:
        inputs, memory = _first_rows(rollout.inputs, rollout.critic_memory)
        return hidden_weights(
            nn.ModuleList(self.networks.value_models), lambda: self.networks.values(inputs, memory)
        )


def _first_rows(inputs: Tree, memory: Tree) -> tuple[Tree, Tree]:
    """One step of two environments. Under hooks a model makes its one-hots, however wide."""
    return tree_map(lambda x: x[:1, :2], inputs), tree_map(lambda x: x[0, :2].clone(), memory)


def _log_ratio(log_prob: Tensor, old: Decisions) -> Tensor:
    return hardtanh(log_prob - old.log_prob, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
