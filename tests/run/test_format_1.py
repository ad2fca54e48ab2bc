"""Files that format 1 wrote. They are never regenerated: every later release must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mappo

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
CHECKPOINT = "checkpoints/step-000000023040.safetensors"

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


@pytest.mark.parametrize("file", ["policy.safetensors", CHECKPOINT])
def test_the_recurrent_policy_still_recalls_every_cue(file):
    policy = mappo.Policy.load(FIXTURES / "recall" / file)
    assert mappo.evaluate(policy, "env.id=mappo/recall").scores["agent"].mean == 1


def test_the_nested_policy_still_gives_the_same_action():
    policy = mappo.Policy.load(FIXTURES / "navigation.safetensors")
    seen = {"current_pos": np.array([1.0, 2.0]), "target": np.array([3.0, -1.0])}
    assert policy.act({"agent_0": seen})["agent_0"] == pytest.approx([0.3954, -0.5802], abs=1e-3)


def test_the_run_resumes_mid_episode_and_keeps_what_it_learned():
    run = Path(shutil.copytree(FIXTURES / "recall", "run"))
    mappo.Trainer.resume(run, "steps=24192").train(progress=False)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["env_steps"] for row in rows] == [1152 * n for n in range(1, 22)]
    assert rows[-1]["optimizer_steps"] == 21 * 16
    assert rows[-1]["return/agent"] > 0.95
