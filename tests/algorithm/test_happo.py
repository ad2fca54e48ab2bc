"""`ppo.order=sequential`."""

from itertools import permutations

import pytest
import torch
from torch import nn

import mappo
from tests.support.small_tasks import Churn, Match
from tests.support.trainers import FROZEN, RAW, small_trainer
from tests.support.updates import Passes, final, run

HAPPO = {"ppo.order": "sequential"}
BEFORE = [0.5, 0.25, 0.25]
AFTER = {"agent_0": [0.6, 0.2, 0.2], "agent_1": [0.25, 0.5, 0.25], "agent_2": [0.4, 0.45, 0.15]}
RATIOS = {"agent_0": [1.2, 0.8, 0.8], "agent_1": [0.5, 2.0, 1.0], "agent_2": [0.8, 1.8, 0.6]}


class Table(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(BEFORE).log())

    def forward(self, inputs, memory):
        return self.logits.expand(*inputs.acting.shape, 3)


class Moves(Passes):
    """Gives every row an advantage of 1, and moves each actor to AFTER in its turn."""

    def on_advantages(self, trainer, batch):
        self.actions = {k: x.action.discrete[..., 0] for k, x in batch.rollout.decisions.items()}
        for advantage in batch.advantages.values():
            advantage.fill_(1)

    def actor_loss(self, batch):
        super().actor_loss(batch)
        batch.actor.logits.data = torch.tensor(AFTER[batch.group]).log()


def three(num_envs, device):
    return Match(num_envs, device, agents=3)


def test_each_actor_is_weighed_by_the_ratios_of_those_before_it():
    settings = (HAPPO, FROZEN, RAW, {"groups": "separate"})
    with small_trainer(three, *settings, actor=Table, callbacks=(seen := Moves())) as trainer:
        trainer.step()
    first, second, third = seen.actor
    ratio = {k: torch.tensor(RATIOS[k])[action].flatten() for k, action in seen.actions.items()}
    factor = {name: batches[0].advantage.flatten() for name, batches in seen.actor.items()}
    torch.testing.assert_close(factor[first], torch.ones(32))
    torch.testing.assert_close(factor[second], ratio[first])
    torch.testing.assert_close(factor[third], ratio[first] * ratio[second])


def test_a_shared_actor_passes_on_the_product_over_its_agents_that_acted():
    class Ratios(Passes):
        def on_advantages(self, trainer, batch):
            self.rollout = batch.rollout
            for advantage in batch.advantages.values():
                advantage.fill_(1)

        def actor_loss(self, batch):
            super().actor_loss(batch)
            if len(self.actor) == 2 and not hasattr(self, "expected"):
                first = next(iter(self.actor))
                inputs, old = self.rollout.inputs.groups[first], self.rollout.decisions[first]
                memory = self.rollout.actor_memory[first][0]
                new = trainer.networks.players[first](inputs, memory)[0].log_prob(old.action)
                self.expected = (new - old.log_prob).exp().where(inputs.acting, 1).prod(2)
                self.found = batch.advantage, batch.mask

    settings = (HAPPO, RAW, {"model.memory": "gru", "model.chunk": 8})
    with small_trainer(Churn, *settings, callbacks=(seen := Ratios())) as trainer:
        trainer.step()
    factor, mask = seen.found
    assert seen.expected.std() > 0.01
    torch.testing.assert_close(factor[mask], seen.expected[..., None].expand_as(mask)[mask])


def test_the_order_is_drawn_anew_for_each_update():
    settings = (HAPPO, FROZEN, {"groups": "separate", "rollout.length": 1})
    trainer, orders = small_trainer(three, *settings, callbacks=(seen := Passes())), set()
    for _ in range(30):
        seen.actor.clear()
        run(trainer, 1)
        orders.add(tuple(seen.actor))
    assert orders == set(permutations(AFTER))


def test_it_learns():
    settings = {"groups": "separate", "rollout.envs": 32, "ppo.epochs": 4, "ppo.minibatches": 2}
    assert final(run(small_trainer(Match, HAPPO, settings), 10), "return/agent_1") > 0.9


def test_with_one_group_it_says_how_to_get_one_per_agent():
    with pytest.warns(mappo.MappoWarning, match="only one.*groups=separate"):
        small_trainer(Match, HAPPO)


def test_the_gradient_of_a_callbacks_parameters_is_logged_over_all_turns():
    class Pull(mappo.Callback):
        def __init__(self):
            self.weight = nn.Parameter(torch.zeros(()))

        def actor_loss(self, batch):
            return 3 * self.weight

    with small_trainer(Match, HAPPO, {"groups": "separate"}, callbacks=Pull()) as trainer:
        assert trainer.step()["callback_grad_norm"] == pytest.approx((3 + 3 + 0) / 3)
