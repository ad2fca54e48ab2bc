"""A convolution over small maps as matrix products, with the maps side by side in memory.

With few channels it is one product with every patch of every map. With many it takes Winograd's
way (Lavin and Gray 2016). A convolution multiplies polynomials, which is cheaper at a few points
than term by term. So the map and the kernel are both taken to as many points as the map has cells,
the channels are mixed once at each point, and the outputs are read off the results. On a map of
7 x 7, a kernel of 3 x 3 then mixes the channels 49 times, and not 225 times.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mappo.models.replayable import replayable
from mappo.system.torch_state import inside_func_transform

POINTS = (1, 0, -1, 0.5, -0.5, 2, -2)  # with infinity, enough for a side of 8; more round too much
MANY_CHANNELS = 16  # with fewer there is too little mixing to pay for the way to the points
FEWEST_MAPS = 16  # with fewer it takes too long to lay out the kernel
Pair = tuple[int, int]


@replayable
class SmallConv2d(nn.Conv2d):
    """An `nn.Conv2d` with no stride or padding, for maps whose `sides` are at most 8."""

    down: Tensor
    across: Tensor
    kernel_points: Tensor
    outputs: Tensor
    first_point: Tensor

    def __init__(self, channels: int, filters: int, kernel: Pair, sides: Pair) -> None:
        super().__init__(channels, filters, kernel)
        self.fused = False  # a trainer sets it, unless replay=off
        self.sides = sides
        self.output_sides = tuple(side - k + 1 for side, k in zip(sides, kernel, strict=True))
        matrices = {
            "down": _powers(sides[0], sides[0]).inverse().T,
            "across": _powers(sides[1], sides[1]).inverse().T,
            "kernel_points": torch.kron(*map(_powers, sides, kernel)),
            "outputs": torch.kron(*map(_powers, sides, self.output_sides)).T,
        }
        for name, matrix in matrices.items():
            self.register_buffer(name, matrix.float().contiguous(), persistent=False)
        self.register_buffer("first_point", torch.zeros(1, dtype=torch.long), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """The result can be flattened without a copy, and its gradient comes in the same layout."""
        if not (self.fused and self._suits(x)):
            return super().forward(x).contiguous()
        y = self._by_points(x) if self.in_channels >= MANY_CHANNELS else self._by_patches(x)
        return y.view(-1, *self.output_sides, len(x)).permute(3, 0, 1, 2)

    def _suits(self, x: Tensor) -> bool:
        if not x.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return False
        fits = len(x) >= FEWEST_MAPS and x.shape[2:] == self.sides and self.bias is not None
        return fits and not inside_func_transform()

    def _by_patches(self, x: Tensor) -> Tensor:
        """`[filters, cells x maps]`."""
        assert self.bias is not None
        down, across = self.kernel_size
        patches = x.permute(1, 2, 3, 0).contiguous().unfold(1, down, 1).unfold(2, across, 1)
        patches = patches.permute(0, 4, 5, 1, 2, 3).flatten(0, 2).flatten(1)
        kernels = self.weight.flatten(1).T.contiguous().T  # whose gradient is then quicker
        return torch.addmm(self.bias[:, None], kernels, patches)

    def _by_points(self, x: Tensor) -> Tensor:
        """`[filters, cells, maps]`."""
        assert self.bias is not None
        maps, channels, height, width = x.shape
        x = self.down @ x.permute(2, 3, 0, 1).reshape(height, -1)
        x = torch.bmm(self.across.expand(height, -1, -1), x.view(height, width, -1))
        kernels = self.kernel_points @ self.weight.reshape(-1, self.kernel_points.shape[1]).T
        points, filters = height * width, self.out_channels
        mixed = _Mix.apply(kernels.view(points, filters, -1), x.view(points, maps, channels))
        # The first point is 1, whose powers give the bias to every output alike.
        mixed.index_add_(0, self.first_point, self.bias[:, None].expand(1, -1, maps))
        return torch.bmm(self.outputs.expand(filters, -1, -1), mixed.transpose(0, 1))


@replayable
class _Mix(torch.autograd.Function):
    """`kernels @ x.mT`. Torch's own would give the gradient of `x` in the other layout."""

    @staticmethod
    def forward(ctx: Any, kernels: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(kernels, x)
        return torch.bmm(kernels, x.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        kernels, x = ctx.saved_tensors
        of_x = torch.bmm(gradient.mT, kernels) if ctx.needs_input_grad[1] else None
        return torch.bmm(gradient, x), of_x


def _powers(points: int, terms: int) -> Tensor:
    """`[points, terms]`: gives a polynomial's value at each point. The last point is infinity."""
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])
