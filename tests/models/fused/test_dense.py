import pytest
import torch
from torch import nn

from mappo.config.keys import ModelConfig
from mappo.models.fused.dense import narrow_head
from mappo.models.layers import MLP


def assert_same(fast, plain, leaves):
    torch.testing.assert_close(fast, plain)
    upstream = torch.randn_like(plain)
    untouched = upstream.clone()
    gradients = [torch.autograd.grad(y, leaves, upstream) for y in (fast, plain)]
    torch.testing.assert_close(*gradients)
    assert torch.equal(upstream, untouched)


@pytest.mark.parametrize("hidden", [[7], [7, 4], [3, 9, 5]])
@pytest.mark.parametrize("input_gradient", [False, True])
def test_the_fused_layers_agree_with_autograd(hidden, input_gradient):
    torch.manual_seed(0)
    mlp, x = MLP(6, hidden, ModelConfig()), torch.randn(11, 6, requires_grad=input_gradient)
    assert mlp.fused
    assert_same(mlp(x), nn.Sequential(*mlp)(x), [*mlp.parameters(), *[x] * input_gradient])


def test_the_narrow_head_is_a_linear_layer_transposed():
    torch.manual_seed(0)
    layer, x = nn.Linear(6, 3), torch.randn(11, 6, requires_grad=True)
    assert_same(narrow_head(x, layer.weight, layer.bias).T, layer(x), [x, *layer.parameters()])
