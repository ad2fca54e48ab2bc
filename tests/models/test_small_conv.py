from unittest.mock import patch

import pytest
import torch
from torch import nn

from mappo.models.fused.small_conv import SmallConv2d
from tests.models.test_features import Lamp
from tests.support.trainers import small_trainer
from tests.support.updates import run, weights


def fused(channels, sides):
    torch.manual_seed(0)
    layer = SmallConv2d(channels, 5, (min(3, sides[0]), min(3, sides[1])), sides)
    layer.fused = True
    return layer


@pytest.mark.parametrize("sides", [(8, 8), (7, 7), (6, 5), (4, 3), (2, 7), (8, 1), (1, 1)])
@pytest.mark.parametrize("channels", [3, 16])
def test_the_products_give_the_convolution_and_its_gradients(channels, sides):
    layer, x = fused(channels, sides), torch.randn(17, channels, *sides, requires_grad=True)
    expected = nn.functional.conv2d(x, layer.weight, layer.bias)
    with patch.object(nn.Conv2d, "forward", side_effect=AssertionError):
        found = layer(x)
    upstream, inputs = torch.randn_like(expected), [x, layer.weight, layer.bias]
    gradients = [torch.autograd.grad(y, inputs, upstream) for y in (found, expected)]
    for ours, plain in [(found, expected), *zip(*gradients, strict=True)]:
        assert ours.shape == plain.shape
        assert (ours - plain).norm() < 2e-5 * plain.norm()


def test_under_bfloat16_it_is_the_plain_convolution():
    layer, x = fused(16, (7, 7)), torch.randn(17, 16, 7, 7)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), nn.functional.conv2d(x, layer.weight, layer.bias))


def test_an_update_on_grids_moves_the_weights_as_the_plain_convolution_does():
    moved = []
    for replay in ("auto", "off"):
        # With so large an epsilon, Adam's step is proportional to the gradient.
        keys = {"replay": replay, "ppo.adam_eps": 10, "ppo.lr": 1}
        trainer = small_trainer(
            Lamp, keys, {"env.kwargs": {"shape": [13, 11, 3], "dtype": "uint8"}}
        )
        before = weights(trainer.networks)
        run(trainer, 1)
        moved.append(weights(trainer.networks) - before)
    assert not torch.equal(*moved)
    assert (moved[0] - moved[1]).norm() < 1e-3 * moved[1].norm()
