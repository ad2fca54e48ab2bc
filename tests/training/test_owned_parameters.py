"""The modules and parameters of a callback."""

import copy

import pytest
import torch
from torch import nn

import mappo
from tests.support.runs import RECURRENT, assert_same_run, newest
from tests.support.small_tasks import Churn, Match
from tests.support.trainers import default_trainer, small_trainer, steps, tiny, trained
from tests.support.updates import weights


class NameTheCue(mappo.Callback):
    def __init__(self):
        self.head = nn.LazyLinear(3)

    def actor_loss(self, batch):
        log_probs = self.head(batch.hidden).log_softmax(-1)
        loss = -log_probs.gather(-1, batch.inputs.observation[..., None])[..., 0]
        self.loss = loss.detach().mean()
        return loss


def test_an_auxiliary_head_trains_under_the_defaults():
    history = list(default_trainer(Match, {"steps": 384 * 8}, callbacks=(head := NameTheCue())))
    assert head.loss < 0.2 and history[-1]["callback_grad_norm"] > 0


class Everywhere(mappo.Callback):
    """Pulls a parameter in each kind of place towards 1."""

    def __init__(self):
        self.plain, self.listed = nn.Parameter(torch.zeros(())), [nn.Parameter(torch.zeros(()))]

    def on_start(self, trainer):
        self.by_group = {name: nn.Linear(1, 1) for name in trainer.networks.trained}

    def actor_loss(self, batch):
        own = self.by_group[batch.group](batch.advantage.new_ones(1))[0]
        return (self.plain - 1) ** 2 + (own - 1) ** 2

    def critic_loss(self, batch):
        return (self.listed[0] - 1) ** 2


def test_parameters_are_found_in_lists_and_dicts_and_train_from_every_loss():
    settings = {"steps": 32 * 12, "ppo.lr": 0.05, "ppo.epochs": 6}
    list(small_trainer(Churn, settings, callbacks=(own := Everywhere())))
    found = [own.plain, *own.listed, *(weights(x).sum() for x in own.by_group.values())]
    assert [x.item() for x in found] == pytest.approx([1] * 4, abs=0.1)


class Predict(mappo.Callback):
    def __init__(self):
        self.head = nn.LazyLinear(1)
        torch.manual_seed(0)  # for the first weights of that layer

    def on_start(self, trainer):
        self.scale = nn.Linear(1, 1)

    def actor_loss(self, batch):
        return (self.scale(self.head(batch.hidden))[..., 0] - batch.advantage).square()


def test_they_are_saved_and_resume_bit_for_bit():
    named = (*RECURRENT, "schedule_steps=112")
    trained(*named, "run_dir=whole", callbacks=(whole := Predict()))
    trained(*named, steps(2), callbacks=Predict())
    mappo.Trainer.resume("run", steps(4), callbacks=(resumed := Predict())).train(progress=False)
    assert_same_run("run", "whole")
    assert torch.equal(weights(whole.head), weights(resumed.head))
    assert torch.equal(weights(whole.scale), weights(resumed.scale))


def test_a_head_that_no_longer_fits_is_named():
    trained(steps(1), callbacks=Predict())
    before, other = newest().parts[0], Predict()
    other.head = nn.Linear(8, 2)
    with pytest.raises(mappo.UsageError, match=r"callbacks.Predict.head does not fit"):
        mappo.Trainer.resume("run", steps(2), callbacks=other).step()
    assert all(state.equals(before[name]) for name, state in newest().parts[0].items())


def test_teachers_and_what_has_its_own_optimiser_are_left_alone():
    class Teachers(mappo.Callback):
        def on_start(self, trainer):
            self.copy = trainer.policy.modules["agent"].actor
            self.optimised = nn.Linear(8, 5)
            self.frozen = nn.Linear(8, 5).requires_grad_(False)
            self.optimizer = torch.optim.SGD(self.optimised.parameters(), 0.1)
            self.before = self.weights()

        def weights(self):
            return weights(nn.ModuleList([self.copy, self.optimised, self.frozen]))

        def actor_loss(self, batch):
            wanted = self.copy(batch.inputs, None)[0]
            wanted = wanted + self.optimised(batch.hidden) + self.frozen(batch.hidden)
            return (batch.distribution.outputs - wanted).square().sum(-1)

    with mappo.Trainer(tiny(), callbacks=(teachers := Teachers())) as trainer:
        assert "callback_grad_norm" not in trainer.step()
    assert torch.equal(teachers.weights(), teachers.before)


class Student(mappo.Callback):
    """Has a module of the actor's own class, which it leaves in `eval()` mode."""

    def on_start(self, trainer):
        self.net = copy.deepcopy(trainer.networks.players["agent"].actor).eval()
        self.first = weights(self.net).tolist()

    def actor_loss(self, batch):
        return (self.net(batch.inputs, None)[0] - 1).square().sum(-1)


def test_a_module_is_trained_and_saved_whatever_its_class_and_mode():
    trained(steps(2), callbacks=(student := Student()))
    assert weights(student.net).tolist() != student.first
    with mappo.Trainer.resume("run", steps(3), callbacks=(resumed := Student())) as trainer:
        assert trainer.run_dir and torch.equal(weights(resumed.net), weights(student.net))


@pytest.mark.tapes
@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_they_train_alike_under_replay_all():
    class Fixed(NameTheCue):
        def on_start(self, trainer):
            self.head = nn.Linear(16, 3)

        def actor_loss(self, batch):
            return self.head(batch.hidden).square().sum(-1)

    found = []
    for replay in ("all", "off"):
        settings = {"replay": replay, "model.hidden": [16], "steps": 384 * 5, "ppo.epochs": 1}
        list(default_trainer(Match, settings, callbacks=(own := Fixed())))
        found.append(weights(own.head))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
