"""Under the shipped defaults, whatever is done to a module, a parameter or a method has effect."""

from functools import cache, wraps

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm

import mappo
from mappo.algorithm import losses
from mappo.algorithm.learner import Learner
from mappo.algorithm.optimizer import Optimizer
from mappo.algorithm.passes import ActorLearner
from mappo.models.actor import Actor
from tests.support.trainers import default_trainer
from tests.support.updates import run, weights

QUICK = {"threads": 1, "rollout.envs": 8, "ppo.minibatches": 1}


def actor_of(trainer):
    return trainer.networks.players["agent"].actor


class Doubled(Actor):
    def forward(self, inputs, memory):
        outputs, memory = super().forward(inputs, memory)
        return 2 * outputs, memory


class ReadsTheTree(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(18, 128)

    def forward(self, observation, features, extras):
        return self.layer(observation)


def halved(function):
    return wraps(function)(lambda *arguments: 0.5 * function(*arguments))


def negate_grad(parameter):
    parameter.grad.neg_()


def hook_every_module(patch):
    hooks = nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, _, x: -x if type(module) is nn.Linear else None)


CHANGES = {
    "forward hook": lambda a, _: a.encoder.mlp[0].register_forward_hook(lambda _, __, x: -x),
    "pre-hook on the head": lambda a, _: a.head.register_forward_pre_hook(lambda _, x: -x[0]),
    "backward hook": lambda a, _: a.head.register_full_backward_hook(lambda _, x, __: (-x[0],)),
    "gradient hook": lambda a, _: a.head.weight.register_hook(torch.neg),
    "hook on .grad": lambda a, _: a.head.weight.register_post_accumulate_grad_hook(negate_grad),
    "hook on every module": lambda _, patch: hook_every_module(patch),
    "swapped activation": lambda a, _: a.encoder.mlp.__setitem__(1, nn.GELU()),
    "appended dropout": lambda a, _: a.encoder.mlp.append(nn.Dropout(0.5)),
    "appended layer": lambda a, _: a.encoder.mlp.append(nn.Linear(128, 128)),
    "replaced head": lambda a, _: setattr(a, "head", nn.Linear(128, 5)),
    "replaced encoder": lambda a, _: setattr(a, "encoder", ReadsTheTree()),
    "spectral norm": lambda a, _: spectral_norm(a.encoder.mlp[0]),
    "parametrisation": lambda a, _: parametrizations.spectral_norm(a.encoder.mlp[2]),
    "frozen layer": lambda a, _: a.encoder.mlp[:2].requires_grad_(False),
    "new memory": lambda a, _: setattr(a.head.weight, "data", 2 * a.head.weight.data),
    "subclass": lambda a, _: setattr(a, "__class__", Doubled),
    "method of one layer": lambda a, _: setattr(a.head, "forward", halved(a.head.forward)),
    "method of a class": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: x.abs()),
    "loss": lambda _, patch: patch.setattr(losses, "policy_loss", halved(losses.policy_loss)),
}


def changed_after_two_updates(change, replay):
    trainer = default_trainer("mappo/spread", QUICK, {"replay": replay})
    run(trainer, 2)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        change(actor_of(trainer), patch)
        return run(trainer, 2)[-1]["grad_norm/agent"], weights(trainer.networks)


@cache
def unchanged_norm():
    return changed_after_two_updates(lambda *_: None, "off")[0]


@pytest.mark.parametrize(
    ("name", "replay"),
    [
        *((name, "auto") for name in CHANGES),
        *((name, "all") for name in ("forward hook", "appended dropout", "parametrisation")),
    ],
)
def test_a_change_to_a_built_in_model_trains_as_in_plain_pytorch(name, replay):
    (norm, ours), (_, plain) = (
        changed_after_two_updates(CHANGES[name], x) for x in (replay, "off")
    )
    assert norm != unchanged_norm()
    assert torch.equal(ours, plain)


@pytest.mark.parametrize("number", [float, np.float32, np.float64])
def test_a_stock_layers_attribute_takes_effect_at_once(number):
    def encoder(space):
        return nn.Sequential(nn.Linear(18, 16), nn.LeakyReLU(number(0.0)))

    seen = []
    for replay in ("auto", "off"):
        trainer = default_trainer("mappo/spread", QUICK, {"replay": replay}, encoder=encoder)
        run(trainer, 2)
        actor_of(trainer).encoder.module[1].negative_slope = number(0.5)
        run(trainer, 1)
        seen.append(weights(trainer.networks))
    assert torch.equal(*seen)


class Halving(nn.GRUCell):
    def forward(self, x, memory):
        return 0.5 * super().forward(x, memory)


@pytest.mark.parametrize(
    "change",
    [
        lambda cell: cell.register_forward_hook(lambda _, __, x: 0.5 * x),
        lambda cell: setattr(cell, "__class__", Halving),
    ],
    ids=["hooked", "subclassed"],
)
def test_a_changed_gru_cell_is_the_same_in_acting_and_in_training(change):
    keys = {"model.memory": "gru", "model.head_gain": 3, "ppo.lr": 1e-30}
    trainer = default_trainer("mappo/spread", QUICK, keys)
    change(actor_of(trainer).recurrence.memory.cell)
    assert run(trainer, 1)[0]["kl/agent"] < 1e-9


class OwnActor(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.encoder = nn.Linear(spec.features, 16).requires_grad_(False)
        self.head = nn.Linear(16, spec.outputs)

    def forward(self, inputs, memory):
        return self.head(self.encoder(inputs.features).relu())


@pytest.mark.parametrize(("own", "replay"), [(None, "auto"), (OwnActor, "auto"), (OwnActor, "all")])
def test_layers_train_exactly_while_they_require_a_gradient(own, replay):
    trainer = default_trainer("mappo/spread", {"replay": replay}, actor=own)
    actor = actor_of(trainer)

    def moved():
        parts = actor.encoder, actor.head
        before = [weights(part) for part in parts]
        trainer.step()
        return [not torch.equal(weights(part), x) for part, x in zip(parts, before, strict=True)]

    actor.encoder.requires_grad_(False)
    assert moved() == moved() == [False, True]
    actor.encoder.requires_grad_(True)
    assert moved() == [True, True]
    actor.head = nn.Linear(actor.head.in_features, 5)
    assert moved() == [True, True]
    actor.head.requires_grad_(False)
    assert moved() == [True, False]
    actor.requires_grad_(False)
    assert moved() == [False, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_does_not_depend_on_the_callers_grad_mode(mode):
    def train():
        trainer = default_trainer("mappo/spread", QUICK, "steps=128")
        trainer.train(progress=False)
        return weights(trainer.networks)

    with mode():
        inside = train()
    assert torch.equal(inside, train())


@pytest.mark.parametrize(("owner", "name"), [(Learner, "train"), (ActorLearner, "backward")])
@pytest.mark.parametrize("how", ["subclass", "class", "instance"])
def test_an_overridden_method_of_the_learner_is_called(owner, name, how, monkeypatch):
    trainer, calls, plain = default_trainer("mappo/spread", QUICK), [], getattr(owner, name)
    target = trainer.loop.learner if owner is Learner else trainer.loop.learner.actors["agent"]
    run(trainer, 2)

    def method(*arguments):
        calls.append(name)
        return plain(*arguments)

    if how == "subclass":
        target.__class__ = type("Mine", (owner,), {name: method})
    elif how == "class":
        monkeypatch.setattr(owner, name, method)
    else:
        setattr(target, name, method.__get__(target))
    run(trainer, 3)
    assert len(calls) == 3 * (1 if owner is Learner else trainer.config.ppo.epochs)


def test_a_hook_may_be_a_method_of_a_callback_that_holds_the_trainer():
    class Watcher(mappo.Callback):
        def on_start(self, trainer):
            self.trainer, self.widths = trainer, set()
            actor_of(trainer).head.register_forward_hook(self.note)

        def note(self, layer, inputs, outputs):
            self.widths.add(outputs.shape[-1])

    watcher = Watcher()
    policy = default_trainer("mappo/spread", QUICK, "steps=1", callbacks=watcher).train(False)
    assert watcher.widths == {5} and list(policy.groups) == ["agent"]


class Parent(nn.Module):
    def __init__(self, spec):
        super().__init__()
        tanh, relu, hidden = nn.Tanh(), nn.ReLU(), nn.Linear(spec.features, 8)
        self.layers = nn.Sequential(hidden, tanh, nn.Linear(8, 8), relu, nn.Linear(8, 5), tanh)

    def forward(self, inputs, memory):
        return self.layers(inputs.features)


class Child(Parent):
    pass


class Wrapper:
    def __init__(self, env):
        self.step = lambda actions: env.step(actions)


@pytest.mark.parametrize("change", ["shared layer", "base class", "optimiser", "wrapped task"])
def test_with_replay_all_a_change_behind_the_users_classes_takes_effect(change):
    def train(replay):
        keys = {"replay": replay, "env.kwargs.max_cycles": 4}
        trainer = default_trainer("mappo/spread", QUICK, keys, actor=Child)
        loop, layers = trainer.loop, actor_of(trainer).layers
        if change == "optimiser":
            loop.learner.actors["agent"].optimizer.__class__ = type("Mine", (Optimizer,), {})
        if change == "wrapped task":
            loop.collector.env = Wrapper(loop.collector.env)
        run(trainer, 3)
        with pytest.MonkeyPatch.context() as patch:
            if change == "shared layer":
                layers[1] = layers[3]
            elif change == "base class":
                patch.setattr(Parent, "forward", halved(Parent.forward))
            elif change == "optimiser":
                layers[0].requires_grad_(False)
            else:
                loop.env._local_ratio = 0.9
            run(trainer, 2)
        return weights(trainer.networks)

    assert torch.equal(train("all"), train("off"))


def test_a_hook_that_is_set_on_one_callback_is_called():
    callback, steps = mappo.Callback(), []
    callback.on_update = lambda trainer, metrics: steps.append(metrics["env_steps"])
    default_trainer("mappo/spread", QUICK, "steps=128", callbacks=callback).train(False)
    assert steps == [64, 128]
