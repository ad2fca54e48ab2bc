from math import inf

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from mappo.models.actions import ActionCodec
from mappo.models.distribution import Action


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(2, 10, (1,)), [2, 2, 6, 8, 10]),
        (Box(-inf, inf, (1,)), [-9, -1, 0, 0.5, 9]),
        (Box(3, inf, (1,)), [3, 3, 4, 4.5, 13]),
        (Box(-inf, 3, (1,)), [-7, 1, 2, 2.5, 3]),
        (Box(7, 7, (1,)), [7] * 5),
        (Box(0, 4, (1,), np.int64), [0, 0, 2, 3, 4]),
        (Box(-3.4e38, 3.4e38, (1,)), [-9, -1, 0, 0.5, 9]),
    ],
    ids=str,
)
def test_minus_one_and_one_are_a_boxs_bounds(space, expected):
    units = torch.tensor([-9, -1, 0, 0.5, 9])[:, None]
    assert ActionCodec(space).to_space(Action(None, units)).flatten().tolist() == expected
    assert units[0] == -9, "the sampled action is kept as it was"


def test_logits_come_first_and_then_means():
    space = Dict(
        a=Box(0, 4, (1,)),
        b=Discrete(3, start=-1),
        c=MultiBinary(1),
        d=MultiDiscrete([2, 3], start=[5, 0]),
    )
    codec = ActionCodec(space)
    tree = codec.to_space(Action(torch.tensor([[0, 1, 1, 2]] * 2), torch.tensor([[0.5]] * 2)))
    assert {k: x[0].tolist() for k, x in tree.items()} == {"a": [3], "b": -1, "c": [1], "d": [6, 2]}
    encoded = codec.encode(tree, torch.tensor([True, False]))
    assert encoded.tolist() == [[1, 0, 0, 0, 1, 0, 1, 0, 0, 1, 0.5], [0] * 11]
