"""A run whose layers were frozen, thawed or replaced is saved, and never loaded as another."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import mappo
from tests.support.runs import assert_same_run
from tests.support.trainers import steps, trained


def mlp(trainer):
    return trainer.networks.players["agent"].actor.encoder.mlp


class AtStart(mappo.Callback):
    def __init__(self, change):
        self.change = change

    def on_start(self, trainer):
        torch.manual_seed(0)
        self.change(trainer)


def swap(trainer):
    mlp(trainer)[1] = nn.GELU()


def grow(trainer):
    mlp(trainer).append(parametrizations.weight_norm(nn.Linear(8, 8)))


def replace(trainer):
    mlp(trainer)[0] = nn.Linear(mlp(trainer)[0].in_features, 8)


def add_parameter(trainer):
    mlp(trainer).register_parameter("unused", nn.Parameter(torch.ones(2)))


def normalise(trainer):
    nn.utils.spectral_norm(mlp(trainer)[0])


def resumed(callbacks=()):
    without = [] if callbacks else ["callbacks.AtStart=null"]
    trainer = mappo.Trainer.resume("run", steps(4), *without, callbacks=callbacks)
    trainer.train(progress=False)
    return trainer


def test_what_was_frozen_or_thawed_stays_so_after_a_resume():
    def schedule(trainer, metrics):
        if trainer.counters.updates in (1, 3):
            mlp(trainer).requires_grad_(trainer.counters.updates == 3)

    trained("run_dir=whole", callbacks=[schedule])
    trained(steps(2), "schedule_steps=112", callbacks=[schedule])
    resumed([schedule])
    assert_same_run("run", "whole")


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize("change", [swap, grow, replace, add_parameter, normalise])
def test_a_run_resumes_exactly_if_on_start_changes_its_layers_again(change):
    trained("run_dir=whole", callbacks=AtStart(change))
    trained(steps(2), "schedule_steps=112", callbacks=AtStart(change))
    resumed(AtStart(change))
    assert_same_run("run", "whole")


def test_what_on_start_freezes_stays_frozen_when_the_checkpoint_is_loaded_after_it():
    trained(steps(2), callbacks=AtStart(swap))
    trainer = resumed([AtStart(swap), AtStart(lambda x: mlp(x).requires_grad_(False))])
    assert not mlp(trainer)[0].weight.requires_grad


def test_a_swapped_layer_that_a_file_cannot_rebuild_is_named():
    trained(steps(2), callbacks=AtStart(swap))
    with pytest.raises(mappo.UsageError, match=r"encoder\.mlp\.1 is GELU"):
        mappo.Policy.load("run")
    with pytest.raises(mappo.UsageError, match=r"encoder\.mlp\.1 is GELU.*on_start"):
        resumed()


def test_an_added_layer_is_named_and_its_weights_are_kept():
    trained("run_dir=whole", callbacks=AtStart(grow))
    trained(steps(2), "schedule_steps=112", callbacks=AtStart(grow))
    with pytest.raises(mappo.UsageError, match=r"encoder\.mlp\.3 is ParametrizedLinear"):
        mappo.Policy.load("run")
    with pytest.raises(mappo.UsageError, match=r"encoder\.mlp\.3 is ParametrizedLinear.*on_start"):
        resumed()
    resumed(AtStart(grow))
    assert_same_run("run", "whole")


def test_a_resume_needs_a_hook_that_changes_values():
    def negate(trainer):
        mlp(trainer).register_forward_hook(lambda layer, inputs, output: -output)

    trained(steps(2), callbacks=AtStart(negate))
    with pytest.raises(mappo.UsageError, match=r"a hook on actor\.encoder\.mlp is missing"):
        resumed()
    assert resumed(AtStart(negate)).finished
