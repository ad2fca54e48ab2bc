import pytest

import mappo
from mappo.config import presets


@pytest.mark.parametrize("name", presets())
def test_each_preset_says_what_it_is_for_and_trains(name):
    assert presets()[name].endswith(".")
    small = ("steps=1", "rollout.envs=2", "rollout.length=6", "rollout.workers=0", "device=cpu")
    (metrics,) = mappo.Trainer(mappo.Config.load(name, *small))
    assert metrics["env_steps"] == 12
    assert metrics["optimizer_steps"] > 0
