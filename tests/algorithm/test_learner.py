from math import log

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mappo
from mappo.algorithm.schedules import Rates
from tests.support.small_tasks import Churn, Clock, Match
from tests.support.trainers import FROZEN, RAW, small_trainer
from tests.support.updates import StandIn, final, run, weights

CONFIGURATIONS = [
    {"model.activation": "relu"},
    {"model.memory": "gru", "critic.actions": True, "env.reward": "team", "ppo.minibatches": 2},
    {"model.memory": "lstm", "critic.input": "local", "ppo.kl_penalty": 0.2, "ppo.value_clip": 0.2},
    {"critic.pool": "attention", "groups": "separate", "model.previous_action": True},
]
each_configuration = pytest.mark.parametrize("keys", CONFIGURATIONS, ids=lambda keys: min(keys))


def test_the_metrics_of_one_update_by_hand():
    keys = {"rollout.length": 5, "ppo.gamma": 0.5, "ppo.gae_lambda": 0, "model.head_gain": 1e-6}
    (metrics,) = run(small_trainer(Clock, FROZEN, RAW, keys, critic=StandIn), 1)
    # Values 0 to 4 meet targets 1.5 to 3.5, so the advantages are 1.5, 1, 0.5, 0 and -0.5.
    expected = {
        "policy_loss": -0.5,
        "value_loss": 0.375,
        "explained_variance": 0,
        "entropy": log(2),
        "kl": 0,
        "clip_fraction": 0,
        "return": 5,
        "episode_length": 5,
        "step_reward": 1,
    }
    assert {k: metrics[f"{k}/agent"] for k in expected} == pytest.approx(expected, abs=1e-5)


@each_configuration
def test_blocks_add_up_to_the_whole_minibatch(keys):
    results = []
    for block_steps in (1000, 5):
        # With so large an epsilon, Adam's step is proportional to the gradient.
        more = {"ppo.block_steps": block_steps, "ppo.adam_eps": 10, "ppo.lr": 1}
        trainer = small_trainer(Churn, keys, more)
        before = weights(trainer.networks)
        run(trainer, 1)
        results.append(weights(trainer.networks) - before)
    assert results[0].abs().max() > 0.005
    torch.testing.assert_close(*results, atol=2e-6, rtol=1e-3)


@each_configuration
def test_junk_in_empty_slots_changes_no_weight(keys):
    trainers = [small_trainer(Churn, keys, {"env.kwargs.junk": x}) for x in (0, float("nan"))]
    for trainer in trainers:
        run(trainer, 2)
    clean, junk = (trainer.networks.state_dict() for trainer in trainers)
    torch.testing.assert_close(clean, junk, atol=0, rtol=0)


def test_the_kl_stop_ends_the_epochs_early():
    def steps(target):
        trainer = small_trainer(Match, {"ppo.epochs": 10, "ppo.target_kl": target})
        return run(trainer, 1)[0]["optimizer_steps"]

    # With one minibatch, the first epoch measures the policy that collected.
    assert [steps(1e-7), steps(100), steps(None)] == [2, 10, 10]


def test_the_kl_stop_is_per_group():
    class Still(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.logits, self.gain = nn.Parameter(torch.zeros(3)), spec.agents == ("agent_0",)

        def forward(self, inputs, memory):
            return (self.logits * self.gain).expand(*inputs.acting.shape, 3)

    keys = {"groups": "separate", "ppo.epochs": 6, "ppo.target_kl": 1e-7}
    trainer = small_trainer(Match, keys, actor=Still)
    run(trainer, 1)
    assert [int(a.optimizer.steps) for a in trainer.loop.learner.actors.values()] == [2, 6]


def test_the_kl_penalty_holds_the_policy_back_and_adapts():
    keys = {"ppo.epochs": 20, "ppo.clip": 10, "ppo.kl_penalty_target": 0.02}
    weak, strong = (
        run(small_trainer(Match, keys, {"ppo.kl_penalty": weight}), 1)[0] for weight in (0.01, 100)
    )
    assert strong["kl/agent"] < 0.01 < 0.04 < weak["kl/agent"]
    assert (weak["kl_penalty/agent"], strong["kl_penalty/agent"]) == pytest.approx((0.015, 50))


def test_the_entropy_bonus_keeps_the_policy_open():
    keys = {"rollout.envs": 32, "ppo.epochs": 4}
    greedy, held = (run(small_trainer(Match, keys, {"ppo.entropy": x}), 12) for x in (0, 20))
    assert final(greedy, "return/agent") > 0.9
    assert final(held, "entropy/agent") > 1.08


def test_a_loss_that_is_not_finite_stops_the_run_before_it_moves_a_weight():
    class Broken(mappo.Callback):
        def actor_loss(self, batch):
            return batch.log_prob.log()

    trainer = small_trainer(Match, callbacks=[Broken()])
    before = weights(trainer.networks.players)
    with pytest.raises(mappo.RunError, match="actor of group 'agent' became NaN"):
        run(trainer, 1)
    assert torch.equal(weights(trainer.networks.players), before)


class NoReads(TorchDispatchMode):
    """Fails on any operation for which a GPU would have to wait for its result."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tags, name = operation.tags, operation.overloadpacket.__name__
        by_mask = "index" in name and any(
            torch.is_tensor(x) and x.dtype == torch.bool
            for indices in args
            if isinstance(indices, list | tuple)
            for x in indices
        )
        dynamic = torch.Tag.dynamic_output_shape in tags and "index" not in name
        assert not (by_mask or dynamic or torch.Tag.data_dependent_output in tags), operation
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("env", [Churn, "mappo/spread"])
@each_configuration
def test_nothing_is_read_back_to_the_host(env, keys, monkeypatch):
    loop = small_trainer(env, keys, {"rollout.length": 26 if isinstance(env, str) else 6}).loop
    for method in ("tolist", "numpy", "cpu"):  # on a CPU tensor these dispatch nothing
        monkeypatch.setattr(torch.Tensor, method, lambda *_, name=method: pytest.fail(name))
    with NoReads():
        metrics = loop.learner.update(loop.collector.collect(), Rates(0.01, 0.01, 0.01))
        with pytest.raises(AssertionError, match="_local_scalar_dense"):
            float(metrics["critic_grad_norm"])


@pytest.mark.cuda
@each_configuration
def test_training_on_cuda(keys):
    churn = small_trainer(Churn, keys, {"device": "cuda", "steps": 96})
    assert churn.train(progress=False).device.type == "cuda"
    assert weights(churn.networks).isfinite().all()
    more = {"device": "cuda", "groups": "auto", "rollout.envs": 64, "ppo.epochs": 4}
    assert final(run(small_trainer(Match, keys, more), 25), "return/agent") > 0.85
