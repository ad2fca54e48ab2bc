"""Files that format 2 wrote. They are never regenerated: every later release must open them."""

import shutil
from pathlib import Path

import pytest

import mappo

RUN = Path(__file__).parents[1] / "fixtures" / "format-2" / "recall"

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


def test_the_policy_still_recalls_every_cue():
    policy = mappo.Policy.load(RUN)
    assert mappo.evaluate(policy, "env.id=mappo/recall").scores["agent"].mean == 1


def test_the_run_resumes_with_the_encoder_that_it_froze():
    with mappo.Trainer.resume(shutil.copytree(RUN, "run"), "steps=24192") as trainer:
        actor = trainer.networks.players["agent"].actor
        assert not actor.encoder.mlp[0].weight.requires_grad and actor.head.weight.requires_grad
        metrics = trainer.step()
    assert metrics["optimizer_steps"] == 21 * 16 and metrics["return/agent"] > 0.95
