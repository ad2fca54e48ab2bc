"""A size that no machine could hold is refused before anything of that size is made."""

import tracemalloc

import gymnasium
import pytest
from gymnasium.spaces import Box, Discrete, Graph, Sequence

import mappo

POINT = Box(0, 1, (2,))


class Empty(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


@pytest.mark.parametrize(
    ("space", "keys"),
    [
        (Sequence(POINT), ["env.max_items=1e10"]),
        (Sequence(Sequence(POINT)), ["env.max_items=1e5"]),
        (Graph(POINT, None), ["env.max_items=1e10"]),
        (Graph(POINT, POINT), ["env.max_items=20", "env.max_edges=1e10"]),
        (POINT, ["env.capacity=1e10"]),
    ],
)
def test_it_is_refused_by_its_key(space, keys):
    config, build = mappo.Config.load(*keys), mappo.Trainer
    tracemalloc.start()
    try:
        with pytest.raises(mappo.UsageError, match=keys[-1].partition("=")[0]):
            build(config, env=lambda: Empty(space))
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
