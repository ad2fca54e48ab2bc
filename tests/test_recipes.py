"""The recipes whose callbacks hold a state."""

import runpy
from pathlib import Path

import pytest

import mappo
from tests.support.stored import assert_same_state
from tests.support.trainers import steps, tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize(
    ("file", "callback", "task"),
    [
        ("auxiliary_head", "PredictReward", None),
        ("curiosity", "Curiosity", "Lock"),
        ("lagrangian", "Lagrangian", "Road"),
    ],
)
def test_a_recipe_resumes_bit_for_bit(file, callback, task):
    names = runpy.run_path(str(ROOT / "examples" / f"{file}.py"))

    def code():
        return {"env": names.get(task), "callbacks": names[callback]()}

    mappo.Trainer(tiny("run_dir=whole"), **code()).train(progress=False)
    mappo.Trainer(tiny(steps(2), "schedule_steps=112"), **code()).train(progress=False)
    mappo.Trainer.resume("run", steps(4), **code()).train(progress=False)
    assert_same_state("run", "whole")
