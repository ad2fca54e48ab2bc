"""Things that people's own models really do."""

import re

import pytest
import torch
from torch import nn

import mappo
from tests.support.trainers import small_trainer
from tests.support.updates import run


class Plain(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(spec.features, spec.outputs)

    def forward(self, inputs, memory):
        return self.layer(inputs.features)


class Keeping(Plain):
    def forward(self, inputs, memory):
        self.last = {"outputs": super().forward(inputs, memory)}
        return self.last["outputs"]


class Masking(Plain):
    def forward(self, inputs, memory):
        return super().forward(inputs, memory) + torch.tensor([1.0, 0, 0, 1, 0]).log()


class Detaching(Plain):
    def forward(self, inputs, memory):
        return super().forward(inputs, memory).detach()


class Listing(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers = [nn.Linear(18, 7)]

    def forward(self, obs):
        return self.layers[0](obs)


class Squeezing(nn.Linear):
    def __init__(self, space):
        super().__init__(18, 7)

    def forward(self, obs):
        return super().forward(obs).squeeze()


def test_an_actor_may_keep_its_last_activations():
    trainer = small_trainer("mappo/spread", {"steps": 32}, actor=Keeping)
    layer = trainer.train(progress=False).modules["agent"].actor.layer
    live = trainer.networks.players["agent"].actor.layer
    assert torch.equal(layer.weight, live.weight)
    assert layer.weight.data_ptr() != live.weight.data_ptr()


def test_an_actor_may_mask_with_minus_infinity():
    trainer = small_trainer("mappo/spread", actor=Masking)
    assert 0 < run(trainer, 2)[-1]["entropy/agent"] < 0.7
    actions = trainer.loop.collector.rollout.decisions["agent"].action.discrete
    assert actions.unique().tolist() == [0, 3]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"actor": Detaching}, "no gradient"),
        ({"encoder": Listing}, "plain list `layers`"),
        ({"encoder": Squeezing}, r"Return \[T, B, A, features\] with T=1"),
    ],
)
def test_a_model_that_could_not_train_is_refused(parts, message):
    with pytest.raises(mappo.UsageError, match=message):
        small_trainer("mappo/spread", **parts)


def test_the_memory_key_does_not_pass_over_an_own_actor_in_silence():
    with pytest.warns(mappo.MappoWarning, match="has no memory"):
        small_trainer("mappo/spread", {"model.memory": "gru"}, actor=Plain)


class Recalling(Plain):
    def forward(self, inputs, memory):
        return super().forward(inputs, memory) + inputs.previous_action


@pytest.mark.parametrize(
    ("actor", "ignored"), [(Plain, ["action", "reward"]), (Recalling, ["reward"])]
)
def test_each_previous_input_that_an_own_actor_ignores_is_named(actor, ignored):
    keys = {"model.previous_action": True, "model.previous_reward": True}
    with pytest.warns(mappo.MappoWarning) as caught:
        small_trainer("mappo/spread", keys, actor=actor)
    assert [re.search(r"use inputs.previous_(\w+)", str(x.message))[1] for x in caught] == ignored


def test_a_hook_of_another_library_is_named():
    class Foreign(mappo.Callback):
        def on_episode_end(self):
            pass

    with pytest.warns(mappo.MappoWarning, match="on_episode_end is never called"):
        small_trainer("mappo/spread", callbacks=[Foreign()])
