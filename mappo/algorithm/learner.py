"""The PPO update: epochs of minibatches. `passes.py` has what happens to each."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from mappo.algorithm import tally as tallies
from mappo.algorithm.batch import Batch, make_batch
from mappo.algorithm.minibatches import Chunking
from mappo.algorithm.optimizer import Optimizer
from mappo.algorithm.passes import (
    ActorLearner,
    ActorPass,
    CriticLearner,
    CriticPass,
    NetworkLearner,
)
from mappo.algorithm.precision import tensor_cores
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.schedules import Rates
from mappo.algorithm.tally import Tally
from mappo.algorithm.teams import Teams
from mappo.config.keys import PPOConfig
from mappo.models.networks import Networks
from mappo.replay.update import TapedUpdate, lanes_for
from mappo.system.ranks import ALONE, Ranks


class Learner:
    def __init__(
        self,
        networks: Networks,
        config: PPOConfig,
        chunking: Chunking,
        generator: torch.Generator,
        teams: Teams | None = None,
        ranks: Ranks = ALONE,
        actor_terms: Sequence[Callable[[ActorPass], Tensor]] = (),
        critic_terms: Sequence[Callable[[CriticPass], Tensor]] = (),
        tf32: bool | None = None,
        tape_threads: int = 0,  # how many threads CPU tapes may use; 0 for no tapes
    ) -> None:
        self.networks, self.config, self.chunking = networks, config, chunking
        self.generator, self.teams, self.ranks, self.tf32 = generator, teams, ranks, tf32
        self.has_terms = bool(actor_terms or critic_terms)
        taped = tape_threads > 0 and not self.has_terms
        lanes = lanes_for(networks, chunking, tape_threads) if taped and ranks.size == 1 else 1

        def optimizer(parameters: Iterable[Tensor]) -> Optimizer:
            muon = config.optimizer == "muon"
            return Optimizer(parameters, config.adam_eps, config.max_grad_norm, ranks, muon, lanes)

        policies = {name: networks.players[name] for name in networks.trained}
        self.actors = {
            name: ActorLearner(name, policy, config, optimizer(policy.parameters()), actor_terms)
            for name, policy in policies.items()
        }
        self.critic = CriticLearner(
            networks, config, optimizer(networks.critic.parameters()), critic_terms
        )
        self._taped = TapedUpdate(self, lanes) if taped else None

    def update(self, rollout: Rollout, rates: Rates) -> dict[str, Tensor]:
        """Train on one rollout. The metrics stay on the device and describe the last epoch."""
        config, actors = self.config, list(self.actors.values())
        path = self._taped if self._taped and self._taped.takes(rollout) else self
        batch, metrics = path.prepare(rollout)
        for epochs in [config.epochs] if config.target_kl is None else [1] * config.epochs:
            tally = path.train([*actors, self.critic], batch, rates, epochs)
            metrics = metrics | tallies.means(tally, self.ranks)
            if config.target_kl is not None:
                kls = torch.stack([metrics[f"kl/{actor.group}"] for actor in actors]).tolist()
                actors = [a for a, kl in zip(actors, kls, strict=True) if kl <= config.target_kl]
                if not actors:
                    break
        for name, actor in self.actors.items():
            metrics |= actor.adapt(metrics[f"kl/{name}"])
        # Only now: until here the models had to see observations as they did when acting.
        path.learn_statistics(rollout)
        return metrics | {"optimizer_steps": self.critic.optimizer.steps}

    def prepare(self, rollout: Rollout) -> tuple[Batch, dict[str, Tensor]]:
        return make_batch(
            rollout, self.networks, self.config, self.teams, self.ranks, self.has_terms
        )

    def train(
        self, learners: Sequence[NetworkLearner], batch: Batch, rates: Rates, epochs: int
    ) -> Tally:
        tally = Tally()
        with tensor_cores(self.tf32):
            for blocks, last_epoch in self.chunking.epochs(epochs, self.generator):
                for block in map(batch.gather, blocks):
                    for learner in learners:
                        gradient, rows = learner.backward(block, rates)
                        learner.optimizer.accumulate(gradient)
                        tallies.add(tally, learner.measure(rows) if last_epoch else {})
                for learner in learners:
                    norm = learner.step(rates)
                    tallies.add(tally, norm if last_epoch else {})
        return tally

    def learn_statistics(self, rollout: Rollout) -> None:
        self.networks.learn_statistics(rollout.inputs, self.ranks)

    def state(self) -> dict[str, object]:
        """The live tensors that a checkpoint holds."""
        return {
            "actors": {name: actor.optimizer.state() for name, actor in self.actors.items()},
            "critic": self.critic.optimizer.state(),
            "kl_weights": {name: actor.kl_weight for name, actor in self.actors.items()},
            "lr_shares": {name: actor.lr_share for name, actor in self.actors.items()},
        }
