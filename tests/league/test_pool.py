"""A checkpoint holds the places of the pool that are filled, and no others."""

import pytest
import torch

import mappo
from tests.support.trainers import default_trainer

TAG = ("mappo/tag", "league.past=0.5", "rollout.envs=4", "rollout.length=25", "threads=1")
GROWING = (*TAG, "league.every_steps=100", "league.others.noise=random", "schedule_steps=600")


def checkpoint_bytes(*words):
    trainer = default_trainer(*TAG, "league.every_steps=100", *words)
    trainer.train(progress=False)
    return max(trainer.run_dir.glob("checkpoints/step*")).stat().st_size


def test_a_checkpoint_grows_with_the_snapshots_and_not_with_the_room_for_them():
    small, large = (checkpoint_bytes("steps=100", f"league.size={n}") for n in (2, 128))
    assert large == pytest.approx(small, rel=0.03)
    assert checkpoint_bytes("steps=400", "league.size=128") > 1.1 * large


def test_a_pool_that_is_still_filling_resumes_exactly():
    whole, half = (default_trainer(*GROWING, f"steps={steps}") for steps in (600, 300))
    whole.train(progress=False)
    half.train(progress=False)
    resumed = mappo.Trainer.resume(half.run_dir, "steps=600")
    resumed.train(progress=False)
    states = [x.loop.shared_state() for x in (resumed, whole)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
