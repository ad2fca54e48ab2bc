"""What a script changes outside an update is saved and recorded."""

import json
import shutil
from pathlib import Path

import pytest
from torch import nn

from mappo import Callback, Config, MappoWarning, Policy, Trainer
from tests.support.runs import assert_same_run, saved
from tests.support.trainers import steps, tiny, trained

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")


def head(modules):
    return modules["agent"].actor.head.weight


def in_code(run):
    return json.loads(Path(run, "run.json").read_text())["in_code"]


def test_save_writes_what_was_changed_since_the_last_update():
    with Trainer(tiny()) as trainer:
        trainer.step()
        nn.init.constant_(head(trainer.networks.players), 0.5)
        trainer.save()
    assert (head(Policy.load("run").modules) == 0.5).all() and saved() == [1]


def test_pre_trained_weights_outlive_an_early_kill_and_set_the_run_apart():
    with Trainer(tiny("cpu_tapes=false")) as trainer:
        nn.init.constant_(head(trainer.networks.players), 0.5)
        trainer.step()
        shutil.copytree("run", "killed")  # as kill -9 would leave it
        list(trainer)
    list(Trainer.resume("killed"))
    assert_same_run("killed", "run")
    trained(steps(1), "run_dir=plain")
    assert in_code("killed") == in_code("run") == {"by_hand.weights": "before the start"}
    assert not in_code("plain")
    with pytest.warns(MappoWarning, match="was given by_hand.weights=before the start"):
        Trainer(Config.load("run/config.yaml")).close()


def lengthen(trainer):
    trainer.envs.set_attr("length", 25 + trainer.counters.updates)


def shrink(trainer):
    head(trainer.networks.players).data.mul_(0.5)


def freeze(trainer):
    trainer.networks.players["agent"].frozen = True


@pytest.mark.parametrize(
    ("change", "name"), [(lengthen, "envs.length"), (shrink, "weights"), (freeze, "frozen")]
)
def test_a_change_in_the_scripts_loop_is_recorded_and_missed_on_a_resume(change, name):
    trainer = Trainer(tiny("cpu_tapes=false", steps(2)))
    for _ in trainer:
        change(trainer)  # also after the last update
    assert in_code("run") == {f"by_hand.{name}": "between updates"}
    with pytest.warns(MappoWarning, match=f"script changed '{name}' between updates"):
        Trainer.resume("run", steps(3)).train(progress=False)
    assert in_code("run") == {f"by_hand.{name}": "between updates"}


def test_the_same_changes_in_a_callback_are_not():
    class Changes(Callback):
        def on_start(self, trainer, *_):
            for change in (lengthen, shrink, freeze):
                change(trainer)

        on_update = on_end = on_start

    trained("cpu_tapes=false", steps(2), callbacks=Changes())
    assert list(in_code("run")) == ["callbacks.Changes"]


@pytest.mark.parametrize("opened", [False, True])
def test_statistics_and_settings_from_before_the_first_update_are_recorded(opened):
    with Trainer(tiny()) as trainer:
        assert not opened or trainer.run_dir
        lengthen(trainer)
        for name, x in trainer.networks.players["agent"].featurizer.named_buffers():
            x += name.endswith("shift")
        trainer.step()
        assert saved() == [0]
        trainer.envs.set_attr("length", 25)  # which changes nothing
    assert in_code("run") == {"by_hand.envs.length": "25", "by_hand.weights": "before the start"}


def test_leaving_the_loop_in_its_last_pass_still_ends_the_run():
    ended = []

    class Ending(Callback):
        def on_end(self, trainer):
            ended.append(trainer.counters.updates)

    for _ in Trainer(tiny(steps(1)), callbacks=Ending()):
        break
    assert ended == [1]
    Trainer.resume("run", callbacks=Ending()).close()  # the folder is free
