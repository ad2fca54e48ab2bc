import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

import mappo
from mappo.adapters.native import stack_values
from mappo.spaces import flat_width, leaves
from tests.support.small_envs import Echo
from tests.support.trainers import small_trainer
from tests.support.updates import run, weights

shapes = st.sampled_from([(), (1,), (3,), (2, 1), (3, 3, 5)])
starts = st.integers(-3, 3)
real_bounds = st.sampled_from([(-1, 1), (0.1, 0.7), (-np.inf, np.inf), (2, np.inf), (-np.inf, -5)])
whole_bounds = st.sampled_from([(0, 1), (3, 9), (0, 127), (4, 4)])


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8", "f2", "i1", "u1", "i4", "i8", "u2"])))
    low, high = draw(real_bounds if dtype.kind == "f" else whole_bounds)
    return Box(dtype.type(low), dtype.type(high), draw(shapes), dtype)


@st.composite
def multi_discretes(draw):
    sizes = np.array(draw(st.sampled_from([[2], [2, 3, 4], [[2, 2], [1, 3]]])))
    offsets = draw(starts) * np.arange(sizes.size).reshape(sizes.shape)
    return MultiDiscrete(sizes, draw(st.sampled_from([np.int64, np.int32])), start=offsets)


spaces = st.recursive(
    boxes()
    | st.builds(Discrete, st.integers(1, 5), start=starts)
    | multi_discretes()
    | st.builds(MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from("zam"), parts, min_size=1).map(lambda d: Dict(**d))
    ),
    max_leaves=6,
)


@given(spaces)
def test_flatten_is_gymnasiums(space):
    space.seed(0)
    values = [space.sample() for _ in range(3)]
    expected = np.stack([gymnasium.spaces.flatten(space, x) for x in values]).astype(np.float32)
    np.testing.assert_array_equal(mappo.flatten(space, stack_values(space, values)), expected)
    np.testing.assert_array_equal(mappo.flatten(space, values[0]), expected[0])
    assert flat_width(space) == expected.shape[1]


@settings(max_examples=40)
@given(spaces, st.sampled_from(["none", "gru"]))
def test_any_space_trains_and_every_action_is_inside_it(space, memory):
    keys = {"model.memory": memory, "model.previous_action": True, "critic.actions": True}
    keys |= {"model.log_std": 1, "rollout.envs": 2, "rollout.length": 4, "env.max_steps": 3}
    with small_trainer(lambda: Echo(space), keys) as trainer:  # Echo checks each action
        before = weights(trainer.networks)
        assert np.isfinite(list(run(trainer, 1)[0].values())).all()
        assert not torch.equal(weights(trainer.networks), before)
        space.seed(0)
        assert space.contains(trainer.policy.act({"agent_0": space.sample()})["agent_0"])


@pytest.mark.tapes
@settings(max_examples=10)
@given(spaces, st.sampled_from(["none", "gru"]))
def test_any_space_trains_to_the_same_bits_from_tapes(space, memory):
    keys = {"model.memory": memory, "model.previous_action": True, "critic.actions": True}
    keys |= {"rollout.envs": 2, "rollout.length": 4, "env.max_steps": 3}
    ends = []
    for tapes in (True, False):
        with small_trainer(lambda: Echo(space), keys, {"cpu_tapes": tapes}) as trainer:
            run(trainer, 4)
            ends.append(weights(trainer.networks))
    assert torch.equal(*ends)


@pytest.mark.parametrize("part", [Sequence(Discrete(2)), Text(5)], ids=["Sequence", "Text"])
def test_a_space_with_no_fixed_size_is_refused_by_name(part):
    message = rf"observation\['a'\]\[1\] is a {type(part).__name__} space.*Pad it"
    with pytest.raises(mappo.UsageError, match=message):
        leaves(Dict(a=Tuple([Discrete(2), part])), "observation")
