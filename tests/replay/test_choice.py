"""The key `replay`, what the banner says of it, and a torch whose private parts are gone."""

import sys
import traceback

import pytest
import torch
from torch import nn

import mappo
from mappo.algorithm import losses
from mappo.cli import main
from mappo.models.layers import Head
from tests.support.trainers import default_trainer
from tests.support.updates import run, weights
from tests.support.watching import REPLAYED, python_calls


class OwnActor(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(spec.features, spec.outputs)

    def forward(self, inputs, memory):
        return self.head(inputs.features)


OWN = "model.actor=tests.replay.test_choice:OwnActor"


@pytest.mark.tapes
@pytest.mark.parametrize("command", ["train", "inspect"])
@pytest.mark.parametrize(
    ("words", "lines"),
    [
        ([], ["group agent, the critic: from a recording"]),
        (
            [OWN],
            ["group agent: as written, since OwnActor is not built in", "critic: from a recording"],
        ),
        ([OWN, "replay=all"], ["group agent, the critic: from a recording"]),
        (["replay=off"], ["nothing: replay=off"]),
    ],
)
def test_the_banner_and_inspect_say_what_is_replayed(command, words, lines, capsys):
    assert (
        main([command, "steps=1", "rollout.envs=2", "rollout.length=2", "device=cpu", *words]) == 0
    )
    printed = " ".join(capsys.readouterr().out.split())
    assert all(line in printed for line in lines)


def test_with_replay_off_the_policy_loss_is_at_most_8_frames_below_train(monkeypatch):
    depths, plain = set(), losses.policy_loss

    def policy_loss(*arguments):
        names = [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe())]
        depths.add(names.index("Trainer.train") + 1)
        return plain(*arguments)

    monkeypatch.setattr(losses, "policy_loss", policy_loss)
    default_trainer("mappo/spread", "replay=off", "steps=700").train(progress=False)
    assert max(depths) <= 8


def test_a_second_derivative_through_a_gru_is_that_of_the_plain_loop():
    class GradientPenalty(mappo.Callback):
        def actor_loss(self, batch):
            weight = batch.actor.encoder.mlp[0].weight
            (slope,) = torch.autograd.grad(batch.log_prob.sum(), weight, create_graph=True)
            return slope.square().sum()

    def train(*words, callbacks=()):
        trainer = default_trainer("mappo/spread", "model.memory=gru", *words, callbacks=callbacks)
        run(trainer, 1)
        return weights(trainer.networks.players)

    penalised = train("replay=off", callbacks=[GradientPenalty()])
    assert not torch.allclose(penalised, train("replay=off"), atol=1e-3)
    torch.testing.assert_close(train(callbacks=[GradientPenalty()]), penalised, atol=1e-4, rtol=0)


def fail(*_, **__):
    raise RuntimeError("changed in this torch")


@pytest.mark.parametrize(
    "damage",
    [
        lambda patch: patch.delattr(torch._C, "_create_function_from_graph", raising=False),
        lambda patch: patch.setattr(
            torch._C, "_create_function_from_graph", lambda *_: fail, False
        ),
        lambda patch: patch.setitem(sys.modules, "mappo.replay.recording", None),
    ],
    ids=["missing", "failing", "not importable"],
)
def test_training_goes_on_without_a_private_part_of_torch(damage, monkeypatch):
    plain = default_trainer("mappo/spread", "replay=off")
    damage(monkeypatch)
    with pytest.warns(RuntimeWarning, match="tapes do not work with torch"):
        trainer = default_trainer("mappo/spread")
    assert python_calls(trainer) == python_calls(plain) == REPLAYED
    assert torch.equal(weights(trainer.networks), weights(plain.networks))


def in_place_of_head(trainer, cls):
    trainer.networks.players["agent"].actor.head.__class__ = cls
    run(trainer, 2)
    return "GroupPolicy.step" not in python_calls(trainer)


@pytest.mark.tapes
def test_a_class_is_replayed_if_it_says_so_itself_wherever_its_file_lies(monkeypatch):
    monkeypatch.setattr(Head, "__module__", "moved.elsewhere")
    subclass = type("Subclass", (Head,), {"__module__": "mappo.models.layers"})
    assert in_place_of_head(default_trainer("mappo/spread"), Head)
    assert not in_place_of_head(default_trainer("mappo/spread"), subclass)


@pytest.mark.tapes
def test_the_preset_of_make_train_plays_its_whole_rollout_from_one_tape():
    trainer = mappo.Trainer(mappo.Config.load("spread", "device=cpu"))
    run(trainer, 3)  # the first rollout is never recorded
    assert not python_calls(trainer, REPLAYED | {"Collector.collect", "Lockstep.step"})
