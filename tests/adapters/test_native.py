import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.spaces import flatten as gymnasium_flatten

from mappo.adapters.native import native_values, stack_observations, stack_values
from mappo.errors import MappoWarning, RunError, UsageError
from mappo.spaces import flatten, leaves
from mappo.spec import GroupSpec
from mappo.trees import tree_get

NESTED = Dict(
    kind=Discrete(4, start=-2),
    parts=Tuple([Box(-1, 1, ()), Box(0, 9, (2, 1), np.uint16), MultiBinary((2, 2))]),
    dials=MultiDiscrete([[2, 3]], start=[[5, -1]]),
)
HYBRID = Dict(aim=Box(-1, 1, (2,)), fire=MultiBinary(2), move=Discrete(3))


def mask_of(action_space, mask):
    group = GroupSpec(("a",), Discrete(2), action_space)
    return stack_observations(group, ["a"], {"a": 0}, {"a": {"action_mask": mask}})[1][0].tolist()


def test_observations_are_stacked_in_the_order_asked_for():
    seen = {agent: dict(reversed(NESTED.sample().items())) for agent in "ab"}
    tree, mask = stack_observations(GroupSpec(("a", "b"), NESTED, Discrete(2)), "ba", seen, None)
    assert mask is None
    assert all(tree_get(tree, leaf.path).dtype == leaf.dtype for leaf in leaves(NESTED))
    expected = np.stack([gymnasium_flatten(NESTED, seen[agent]) for agent in "ba"])
    np.testing.assert_allclose(flatten(NESTED, tree), expected, rtol=1e-6)


def test_native_values_are_in_the_space_and_fresh():
    samples = [NESTED.sample() for _ in range(5)]
    tree = stack_values(NESTED, samples)
    values = native_values(NESTED, tree)
    tree["dials"].zero_()
    for value, sample in zip(values, samples, strict=True):
        assert NESTED.contains(value) and type(value["kind"]) is int
        assert (gymnasium_flatten(NESTED, value) == gymnasium_flatten(NESTED, sample)).all()


def test_a_bound_rounded_to_float32_stays_inside_a_float64_box():
    space = Box(-0.1, 0.1, (1,), np.float64)
    assert space.contains(native_values(space, torch.tensor([[0.1]]))[0])


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (Discrete(3), np.array([0.0, 1.0, 1.0]), [0, 1, 1]),
        (Discrete(3), torch.tensor([True, False, True]), [1, 0, 1]),
        (MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], [0, 1, 1, 0, 1]),
        (MultiDiscrete([2, 3]), (np.array([0, 1]), [1, 0, 1]), [0, 1, 1, 0, 1]),
        (MultiDiscrete([[2], [2]]), (([0, 1],), (None,)), [0, 1, 1, 1]),
        (MultiBinary(3), np.array([0, 1, 2], np.int8), [1, 0, 0, 1, 1, 1]),
        (HYBRID, {"move": [0, 0, 1], "aim": None}, [1, 1, 1, 1, 0, 0, 1]),
        (HYBRID, [1, 0, 1, 1, 0, 0, 1], [1, 0, 1, 1, 0, 0, 1]),
        (Tuple([Box(0, 1), Discrete(2)]), (None, [0, 1]), [0, 1]),
    ],
)
def test_every_form_of_mask_comes_out_flat(space, mask, flat):
    assert mask_of(space, mask) == flat


@pytest.mark.parametrize(
    ("space", "mask", "kind", "words"),
    [
        (Discrete(3), [1, 1], UsageError, "3 choices.*a mask of 2"),
        (HYBRID, {"mvoe": [1, 1, 1]}, UsageError, "'mvoe'"),
        (MultiDiscrete([2, 2]), ([1, 1],), UsageError, "2 parts"),
        (MultiDiscrete([2, 2]), [1, 1, 0, 0], RunError, "all zero for one part"),
    ],
)
def test_a_bad_mask_names_its_agent(space, mask, kind, words):
    with pytest.raises(kind, match=f"agent 'a', action_mask.*{words}"):
        mask_of(space, mask)


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        ({"scan": np.zeros(3)}, UsageError, r"shape \(2,\).*\(3,\)"),
        ({"scan": 1}, UsageError, r"shape \(2,\).*\(\)"),
        ({}, UsageError, "without it"),
        ({"scan": None}, UsageError, "None"),
        ({"scan": [0.5, 1]}, UsageError, "fractions"),
        ({"scan": [np.nan, 1]}, RunError, "NaN"),
    ],
)
def test_a_bad_observation_names_agent_and_path(value, kind, words):
    group = GroupSpec(("a",), Dict(scan=Box(0, 9, (2,), np.uint8)), Discrete(2))
    with pytest.raises(kind, match=rf"agent 'a', observation\['scan'\].*{words}"):
        stack_observations(group, ["a"], {"a": value}, None)


def test_forgetting_the_infos_of_a_masked_group_is_warned_of():
    group = GroupSpec(("a",), Discrete(2), Discrete(2), masked=True)
    with pytest.warns(MappoWarning, match="infos"):
        assert stack_observations(group, ["a"], {"a": 0}, None)[1].all()


@pytest.mark.parametrize("mask", [np.array([0, 0, -1e9]), np.array([0, 0, -100], np.int8)])
def test_a_mask_meant_to_be_added_to_logits_is_refused(mask):
    group = GroupSpec(("a",), Discrete(2), Discrete(3), masked=True)
    with pytest.raises(UsageError, match="1 for a legal action"):
        stack_observations(group, ["a"], {"a": 0}, {"a": {"action_mask": mask}})
