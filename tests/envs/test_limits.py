"""A size that no machine could hold is refused at once, with the limit."""

import pytest

import mappo
from mappo_envs import TASKS

SIZES = {
    "spread": ["N", "num_agent_neighbors", "num_landmark_neighbors"],
    "tag": ["num_good", "num_adversaries", "num_obstacles"],
    "navigation": ["N"],
    "recall": ["N", "cues", "delay"],
    "foraging": ["field_size", "players", "max_num_food", "sight", "max_player_level"],
    "warehouse": ["sensor_range", "shelf_rows", "column_height", "n_agents", "msg_bits"],
}


@pytest.mark.parametrize(("task", "name"), [(k, name) for k, x in SIZES.items() for name in x])
def test_an_absurd_argument_is_named_with_its_limit(task, name):
    config = mappo.Config.load(f"env.id=mappo/{task}", f"env.kwargs.{name}=1e6")
    with pytest.raises(mappo.UsageError, match=rf"{name} is 1000000.*at most [\d,]+, which is"):
        mappo.Trainer(config)


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        ("warehouse", {"shelf_rows": 400, "column_height": 400}),
        ("warehouse", {"task": "10000s-tiny-2ag"}),
        ("foraging", {"task": "100000x100000-2p-2f"}),
        ("reference", {"max_cycles": 1e30}),
        *((task, {"num_envs": 10**9}) for task in ("speaker_listener", "foraging", "warehouse")),
        ("recall", {"num_envs": 10**6, "N": 10_000, "cues": 10_000}),
    ],
)
def test_so_are_sizes_that_come_from_a_name_or_are_absurd_only_together(task, arguments):
    with pytest.raises(mappo.UsageError, match="limit"):
        TASKS[task](**arguments)
