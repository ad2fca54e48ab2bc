"""What the optimiser and the KL rules do to whole runs under the shipped defaults."""

from dataclasses import replace

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn

from mappo import EnvSpec
from tests.support.small_tasks import Task, group, numbers
from tests.support.trainers import default_trainer
from tests.support.updates import copied, run, weights


class Visitors(Task):
    """The group `guest` is there only while `present`."""

    present, choices = True, 3

    def __init__(self, num_envs, device, **settings):
        super().__init__(num_envs, device, **settings)
        spaces = numbers(12), Discrete(self.choices)
        self.spec = EnvSpec(group("agent", 2, *spaces) | group("guest", 2, *spaces))

    def observe(self):
        return {name: self.random(2, 12) for name in self.spec.groups}

    def pay(self, actions):
        return {name: action == 0 for name, action in actions.items()}

    def view(self):
        view = super().view()
        guests = view.groups["guest"]
        there = guests.live & self.present
        view.groups["guest"] = replace(guests, live=there, observed=there, acting=there)
        return view


def test_nothing_of_an_absent_group_moves():
    trainer = default_trainer(Visitors, "critic.input=local", "ppo.kl_penalty=0.2")
    networks = trainer.networks
    parts = [networks.players["guest"], networks.critic.encoders["guest"]]
    parts += [networks.critic.heads["guest"], networks.critic.encoders["agent"]]
    run(trainer, 2)
    trainer.loop.env.present = False
    (last,) = run(trainer, 1)  # which starts with the guests still there
    before, history = [weights(part) for part in parts], run(trainer, 20)
    still = [torch.equal(weights(part), x) for part, x in zip(parts, before, strict=True)]
    assert still == [True, True, True, False]
    assert all(history[-1][k] == last[k] for k in ("kl_penalty/guest", "lr_share/guest"))


def test_a_long_run_gathers_no_denormal_numbers():
    """A dead unit's momentum falls below float32's normal range after about 800 steps."""
    trainer = default_trainer("mappo/spread", "rollout.envs=2", "threads=1")
    run(trainer, 1)
    with torch.no_grad():
        trainer.networks.players["agent"].actor.encoder.mlp[0].bias[:8] = -1e4
    optimizer = trainer.loop.learner.actors["agent"].optimizer
    for _ in range(60):
        run(trainer, 1)
        moments = torch.cat([optimizer.mean, optimizer.square]).abs()
        assert not ((moments > 0) & (moments < torch.finfo(torch.float32).tiny)).any()
    assert (optimizer.mean == 0).sum() >= 8 * 21


class Embedder(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.head, self.slots = nn.Linear(32, spec.outputs), nn.Embedding(16, 32)
        self.hidden = nn.Linear(spec.features, 32)

    def forward(self, inputs, memory):
        return self.head((self.hidden(inputs.features) + self.slots.weight[:2]).tanh())


@pytest.mark.parametrize("choices", [8, 9])
@pytest.mark.parametrize(
    ("actor", "hidden"),
    [(None, {"encoder.mlp.0.weight", "encoder.mlp.3.weight"}), (Embedder, {"hidden.weight"})],
)
def test_heads_and_embeddings_take_adam_at_any_size(choices, actor, hidden):
    def after_one_step(optimizer):
        keys = {"ppo.epochs": 1, "ppo.minibatches": 1, "ppo.optimizer": optimizer}
        trainer = default_trainer(Visitors, keys, {"env.kwargs.choices": choices}, actor=actor)
        run(trainer, 1)
        return dict(trainer.networks.players["agent"].actor.named_parameters())

    muon, adam = after_one_step("muon"), after_one_step("adam")
    assert {name for name in muon if not torch.equal(muon[name], adam[name])} == hidden


ONE_STEP = ("ppo.epochs=1", "ppo.minibatches=1")


def test_the_rate_and_the_penalty_follow_the_kl_that_one_step_caused():
    keys = ("ppo.lr=0.2", "ppo.kl_penalty=0.2", "model.normalize_observations=false")
    trainer, kept = default_trainer("mappo/spread", *ONE_STEP, *keys), []
    metrics = trainer.loop.step(lambda rollout: kept.append(copied(rollout)))
    new, _ = trainer.networks.players["agent"](kept[0].inputs.groups["agent"], None)
    old = kept[0].decisions["agent"].outputs.log_softmax(-1)
    kl = (old.exp() * (old - new.outputs.log_softmax(-1))).sum(-1).mean().item()
    assert metrics["update_kl/agent"] == pytest.approx(kl, rel=1e-4)
    assert metrics["kl/agent"] == pytest.approx(0, abs=1e-6) and kl > 4 * 0.05
    assert (metrics["kl_penalty/agent"], metrics["lr_share/agent"]) == pytest.approx((0.3, 1 / 16))


def test_one_step_per_update_is_held_near_the_kl_limit():
    history = run(default_trainer("mappo/spread", *ONE_STEP, "ppo.lr=0.4"), 12)
    assert history[-1]["lr_share/agent"] < 0.25
    assert history[-1]["update_kl/agent"] < 2 * 0.05 < history[0]["update_kl/agent"]


def test_the_kl_limit_falls_with_the_schedule():
    """The second update of six has 13/15 of the first rate."""
    keys = ("steps=2304", "ppo.lr_final=0.2", "ppo.lr_kl=0.00007", "threads=1")
    first, second = run(default_trainer("mappo/spread", *ONE_STEP, *keys), 2)
    factor = (13 / 15 * 0.00007 / second["update_kl/agent"]) ** 0.5
    assert 0.5 < factor < 1.2
    assert second["lr_share/agent"] == pytest.approx(factor * first["lr_share/agent"], rel=1e-4)
