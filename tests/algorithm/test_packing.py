"""Passes that leave out the agents that do not act."""

import pytest
import torch

from mappo import Callback
from tests.support.small_tasks import Churn
from tests.support.trainers import FROZEN, small_trainer
from tests.support.updates import run

SIZES = {"rollout.envs": 16, "ppo.minibatches": 2, "ppo.epochs": 1, "ppo.block_steps": 200}


def passes(keys, pack, **parts):
    """The gradient of each step of the scouts, the rows that their actor saw, and the metrics."""
    trainer = small_trainer(Churn, FROZEN, SIZES, {"ppo.lr_kl": 0.01}, keys, **parts)
    learner, gradients, agents = trainer.loop.learner, [], []
    learner.pack &= pack
    scouts = learner.actors["scout"]
    backward, step = scouts.backward, scouts.optimizer.step

    def counted(batch, block, *rest):
        agents.append(block.steps(batch.inputs.acting).numel())
        return backward(batch, block, *rest)

    def noted(lr):
        gradients.append(scouts.optimizer.gradient_sum.clone())
        return step(lr)

    scouts.backward, scouts.optimizer.step = counted, noted
    (metrics,) = run(trainer, 1)
    return gradients, sum(agents), {k: x for k, x in metrics.items() if "/scout" in k}


@pytest.mark.parametrize(
    "keys",
    [
        {"model.agent_id": True, "model.previous_action": True, "ppo.magnet": 0.1},
        {"model.memory": "gru", "model.chunk": 2, "rollout.length": 7, "ppo.kl_penalty": 0.2},
        {"ppo.order": "sequential", "rollout.envs": 15, "rollout.length": 7},
    ],
    ids=min,
)
def test_each_step_has_the_same_gradient_from_fewer_rows(keys):
    (packed, few, mine), (plain, many, theirs) = (passes(keys, x) for x in (True, False))
    torch.testing.assert_close(packed, plain, rtol=1e-4, atol=1e-4)
    assert mine == pytest.approx(theirs, rel=1e-3, abs=1e-6)
    assert few < 0.85 * many


def test_a_loss_term_still_sees_every_agent_in_its_slot():
    shapes = set()

    class Term(Callback):
        def actor_loss(self, batch):
            shapes.add(batch.mask.shape[2])
            return torch.zeros_like(batch.advantage)

    passes({}, True, callbacks=[Term()])
    assert shapes == {3, 2}
