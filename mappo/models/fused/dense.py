"""The fast path of the dense layers, with hand-written backward passes.

Autograd would allocate a second gradient for each ReLU, and leave the layout of each product to
chance. For layers this narrow, that costs a third of the time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_relu_slope = torch.ops.aten.threshold_backward.grad_input


def relu_layers(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Linear and ReLU in turn on `x [N, inputs]`. `weights` alternates weight and bias."""
    return _Layers.apply(x, *weights) if torch.is_grad_enabled() else _forward(x, weights)[-1]


def narrow_head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer from `[N, inputs]` to `[outputs, N]`, twice as fast for few outputs."""
    return _Head.apply(x, weight, bias) if torch.is_grad_enabled() else _head(x, weight, bias)


def _forward(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    layers = [x]
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        layers.append(torch.addmm(bias, layers[-1], weight.t()).relu_())
    return layers


def _head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias.unsqueeze(1), weight, x.t())


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        layers = _forward(x, weights)
        ctx.save_for_backward(*weights[::2], *layers)
        return layers[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, layers = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        grads: list[Tensor] = []
        scratch = torch.empty_like(layers[-1])  # the incoming gradient is not ours to overwrite
        for index in reversed(range(len(weights))):
            grad = _relu_slope(grad, layers[index + 1], 0, grad_input=scratch)
            grads = [(layers[index].t() @ grad).t(), grad.sum(0), *grads]
            if index or ctx.needs_input_grad[0]:
                grad = scratch = grad @ weights[index]
        return (grad if ctx.needs_input_grad[0] else None, *grads)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _head(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad.t() @ weight, grad @ x, grad.sum(1)
