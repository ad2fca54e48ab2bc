"""A convolution over a small map as three matrix products (Lavin and Gray 2016).

A convolution multiplies polynomials, which is cheaper at a few points than term by term. So the map
and the kernel are both taken to as many points as the map has cells, the channels are mixed once at
each point, and the outputs are read off the results. On a map of 7 x 7, a kernel of 3 x 3 then
mixes the channels 49 times, and not 225 times.
"""

import torch
from torch import Tensor, nn

from mappo.models.replayable import replayable

POINTS = (1, 0, -1, 0.5, -0.5, 2, -2)  # with infinity, enough for a side of 8; more round too much
FEWEST_CHANNELS = 16  # with fewer there is too little mixing to pay for the way to the points
FEWEST_MAPS = 16  # with fewer it takes too long to bring the kernel there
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
            "outputs": torch.kron(*map(_powers, sides, self.output_sides)),
        }
        for name, matrix in matrices.items():
            self.register_buffer(name, matrix.float().contiguous(), persistent=False)
        self.register_buffer("first_point", torch.zeros(1, dtype=torch.long), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """The channels come first in the result's memory, where flattening wants them."""
        if self.fused and self._suits(x):
            return self._by_points(x)
        return super().forward(x).contiguous()

    def _suits(self, x: Tensor) -> bool:
        if not x.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return False
        enough = self.in_channels >= FEWEST_CHANNELS and len(x) >= FEWEST_MAPS
        return enough and x.shape[2:] == self.sides

    def _by_points(self, x: Tensor) -> Tensor:
        maps, channels, height, width = x.shape
        x = self.down @ x.permute(2, 3, 0, 1).reshape(height, -1)
        x = torch.bmm(self.across.expand(height, -1, -1), x.view(height, width, -1))
        kernels = self.kernel_points @ self.weight.flatten(2).permute(2, 1, 0).flatten(1)
        points = height * width
        mixed = torch.bmm(x.view(points, maps, channels), kernels.view(points, channels, -1))
        if self.bias is not None:  # at the point 1, whose powers give it to every output alike
            mixed.index_add_(0, self.first_point, self.bias.expand(1, maps, -1))
        return (mixed.view(points, -1).T @ self.outputs).view(maps, -1, *self.output_sides)


def products_keep_float32() -> bool:
    """Some CPUs can be told to round a product's factors, and the points would magnify that."""
    x = torch.full((64, 64), 1 + 2**-20, device="cpu")
    return torch.equal(x @ torch.eye(64, device="cpu"), x)


def _powers(points: int, terms: int) -> Tensor:
    """`[points, terms]`: gives a polynomial's value at each point. The last point is infinity."""
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])
