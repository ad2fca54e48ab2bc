"""Callbacks belong to the run: in its config, in its checkpoints, and in its record."""

import json
import threading
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mappo import Callback, MappoWarning, Trainer, UsageError
from mappo.run.checkpoints import Checkpoint
from mappo.run.plain_state import PlainState
from tests.support.methods import HERE, Bonus, peak
from tests.support.runs import assert_same_run, newest, resume, saved, train
from tests.support.stored import rows
from tests.support.trainers import UPDATE, steps, tiny, trained

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")
BONUS = (f"callbacks.bonus.id={HERE}:Bonus", "callbacks.bonus.kwargs.weight=2")
HORIZON = f"schedule_steps={4 * UPDATE}"


def in_code():
    return json.loads(Path("run/run.json").read_text())["in_code"]


def test_a_callback_given_in_code_must_be_given_again_and_gets_its_state(capsys):
    for run, updates in (("run", 2), ("whole", 4)):
        torch.manual_seed(0)
        trained(steps(updates), HORIZON, f"run_dir={run}", callbacks=[Bonus(0.5)])
    assert in_code() == {"callbacks.Bonus": "Bonus(weight=0.5)"}
    assert resume(steps(4)) == 2 and "was given Bonus(weight=0.5)" in capsys.readouterr().err
    Trainer.resume("run", steps(4), callbacks=[Bonus(0.5)]).train(progress=False)
    assert_same_run("run", "whole")


def test_a_callback_can_move_from_code_into_the_config():
    trained(steps(2), callbacks=[Bonus()])
    assert resume(steps(3), f"callbacks.Bonus.id={HERE}:Bonus") == resume(steps(4)) == 0
    assert rows()[-1]["seen"] == 4 and in_code() == {}


@pytest.mark.parametrize(
    ("words", "callbacks", "mark"),
    [
        (
            ["callbacks.Bonus=null"],
            [],
            {"resumed.callbacks.Bonus": "Bonus(weight=0.1) until 56 steps"},
        ),
        ([], [Bonus(3)], {"resumed.callbacks.Bonus": "Bonus(weight=0.1) until 56 steps"}),
        ([], [Bonus(), peak], {"resumed.callbacks.peak": "nothing until 56 steps"}),
    ],
)
def test_a_change_of_callbacks_on_a_resume_is_named_and_kept(words, callbacks, mark):
    trained(steps(2), callbacks=[Bonus()])
    with pytest.warns(MappoWarning, match="and is now"):
        Trainer.resume("run", steps(3), *words, callbacks=callbacks).train(progress=False)
    Trainer.resume("run", steps(4), callbacks=callbacks).train(progress=False)
    assert mark.items() <= in_code().items()


def test_a_resume_cannot_change_a_callbacks_argument(capsys):
    trained(*BONUS)
    assert resume("callbacks.bonus.kwargs.weight=3") == 2
    assert "cannot change callbacks.bonus.kwargs.weight" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["made in on_start", "reset in on_start", "read in on_start"])
def test_the_state_is_there_whatever_on_start_does(kind):
    class Counting(Callback):
        if kind != "made in on_start":
            count = torch.zeros(())

        def on_start(self, trainer):
            if kind == "read in on_start":
                self.first = int(self.count)
            self.count = self.count.clone() if kind == "read in on_start" else torch.zeros(())

        def on_update(self, trainer, metrics):
            metrics["count"] = self.count.add_(1).item()

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = torch.zeros_like(self.count).copy_(state["count"])

    trained(steps(2), callbacks=[Counting()])
    Trainer.resume("run", steps(3), callbacks=[again := Counting()]).train(progress=False)
    assert [row["count"] for row in rows()] == [1, 2, 3] and getattr(again, "first", 2) == 2


def test_a_callback_that_is_a_module_is_saved_as_one():
    class Head(Callback, nn.Linear):
        pass

    trained(steps(1), callbacks=[first := Head(2, 2)])
    Trainer.resume("run", steps(2), callbacks=[second := Head(2, 2)]).train(progress=False)
    assert second.weight.equal(first.weight)


def test_a_state_that_cannot_be_stored_is_refused_by_name_and_no_weights_are_lost():
    class Locking(Bonus):
        def state_dict(self):
            return super().state_dict() | ({"more": [threading.Lock()]} if self.seen == 2 else {})

    with pytest.raises(
        UsageError, match=r"callbacks.Locking: state_dict\(\)\['more'\]\[0\] is a lock"
    ):
        trained(callbacks=[Locking()])
    assert saved() == [2]
    with pytest.warns(MappoWarning, match="lacks the state of callbacks.Locking"):
        Trainer.resume("run", steps(3), callbacks=[Locking()]).train(progress=False)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ARRAYS = st.sampled_from(
    [
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        np.float32(2),
        np.zeros(0),
        torch.eye(2).bfloat16(),
        *(Counter({(0, 1): 2}), defaultdict(float, a=1.0), deque([1], 3), {4}),
    ]
)


@given(
    st.recursive(
        SCALARS | ARRAYS,
        lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.text() | st.integers(), x),
        max_leaves=8,
    )
)
def test_any_plain_state_comes_back_as_it_was(value):
    state = PlainState.copy_of(value, "state")
    back = PlainState(json.loads(json.dumps(state.tree)), state.tensors).value(torch.device("cpu"))
    assert repr(back) == repr(value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([BONUS[0], "callbacks.bonus.kwargs.wieght=1"], "no such argument. Did you mean 'weight'?"),
        (["callbacks.bnous.kwargs.weight=1"], "callbacks.bnous.id: this is not set"),
        ([f"callbacks.x.id={HERE}:HERE"], "Name a subclass of mappo.Callback"),
        (["callbacks.x.id=torch.nn:Linear"], "Set callbacks.x.kwargs.in_features"),
        (["checkpoint.best=eval/final/won"], "Set eval.every_steps"),
    ],
)
def test_wrong_words_are_refused_before_the_run(words, message, capsys):
    assert train(*words) == 2 and message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(("best", "update"), [("peak", 3), ("-peak", 1), ("step_reward", None)])
def test_the_best_checkpoint_follows_its_metric_also_between_saves(best, update):
    words = (f"callbacks.p.id={HERE}:peak", "callbacks.p.kwargs.at=3", "rollout.length=7")
    trained(*words, f"checkpoint.best={best or 'null'}")
    found = Checkpoint.read(Path("run/checkpoints/best.safetensors"))
    if update is None:  # a rollout is played by the weights from before its update
        update = np.argmax([row["step_reward/agent"] for row in rows()])
    assert found.counters.updates == update and saved() == [4]
    assert newest().counters.best == found.counters.best


def test_a_best_metric_that_never_comes_is_named():
    with pytest.warns(MappoWarning, match="checkpoint.best=paek .* Did you mean 'peak'"):
        Trainer(tiny("checkpoint.best=paek"), callbacks=[peak]).train(progress=False)


def test_a_run_that_dropped_a_callback_and_saved_nothing_since_has_no_edited_config():
    trained(steps(1), callbacks=[peak])
    (file,) = Path("run/checkpoints").glob("step-*")
    before = file.read_bytes()
    with pytest.warns(MappoWarning, match="and is now nothing"):
        with Trainer.resume("run", steps(2), "callbacks.peak=null") as trainer:
            assert "peak: null" in (trainer.run_dir / "config.yaml").read_text()
        file.write_bytes(before)  # as if it had been killed
        Trainer.resume("run").close()


def test_a_misspelt_name_drops_no_callback_in_silence(capsys):
    trained(steps(1), *BONUS)
    assert resume(steps(2), "callbacks.bnous=null") == 2
    assert "no such callback. Its callbacks are 'bonus'" in capsys.readouterr().err
