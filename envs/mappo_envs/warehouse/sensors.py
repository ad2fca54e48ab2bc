"""What the robots see, in each of rware's four kinds of observation."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from torch import Tensor
from torch.nn.functional import embedding

from mappo.models.replayable import replayable
from mappo.trees import Tree
from mappo_envs.warehouse.floor import STRIDES, Floor
from mappo_envs.warehouse.options import WarehouseOptions


@replayable
@dataclass(frozen=True)
class Robots:
    cell: Tensor  # [A, B]
    direction: Tensor  # [A, B] up, down, left or right
    loaded: Tensor  # [A, B] it carries the shelf in its cell
    message: Tensor  # [bits, A, B]


@replayable
class Sensors:
    """A robot sees the `W` cells of a square around it, row by row."""

    def __init__(self, options: WarehouseOptions, floor: Floor) -> None:
        self._options, self._floor, device = options, floor, floor.cells.device
        self._side = 2 * options.sensor_range + 1
        reach = range(-options.sensor_range, options.sensor_range + 1)
        squares = [  # by direction, turned so that the cells ahead come first
            [
                (x * right - y * down) * floor.row_length - y * right - x * down
                for y in reach
                for x in reach
            ]
            for right, down in STRIDES
        ]
        self._squares = torch.tensor(squares, device=device)  # [4, W] as offsets of cell numbers

        def table(rows: list[list[float]]) -> Tensor:
            return torch.tensor(rows, dtype=torch.float32, device=device)

        ways: list[list[float]] = np.eye(4).tolist()
        self._one_hot = table(ways)
        scale = [
            max(n - 1, 1) if options.normalised_coordinates else 1
            for n in (floor.width, floor.height)
        ]
        self._places = table([np.divide(floor.place(c), scale).tolist() for c in range(floor.size)])
        robots = [[0, *ways[0]], *([1, *way] for way in ways)]  # an empty cell shows "up"
        shelves = [[0, 0], [1, 0], [1, 1]]  # none, one, and one that is requested
        self._readings = table([[*robot, *shelf] for robot in robots for shelf in shelves])

    def space(self) -> Space:
        options, side = self._options, self._side
        image = Box(0, 1, (len(options.image_observation_layers), side, side), np.float32)
        if options.observation_type == "flattened":
            return Box(-inf, inf, (8 + side**2 * (7 + options.msg_bits),), np.float32)
        if options.observation_type == "image":
            return image
        if options.observation_type == "image_dict":
            return Dict({"image": image, "features": Box(-inf, inf, (6,), np.float32)})
        bit, way = MultiBinary(1), Discrete(4)
        location = Box(0, max(self._floor.height, self._floor.width), (2,), np.int32)
        own = OrderedDict(location=location, carrying_shelf=bit, direction=way, on_highway=bit)
        message = {"local_message": MultiBinary(options.msg_bits)} if options.msg_bits else {}
        cell = OrderedDict(
            has_agent=bit, direction=way, **message, has_shelf=bit, shelf_requested=bit
        )
        return Dict(OrderedDict(self=Dict(own), sensors=Tuple([Dict(cell)] * side**2)))

    def read(self, robots: Robots, shelves: Tensor) -> Tree:
        """`[B, A, ...]`. `shelves` has the cell of each shelf, with the requested ones first."""
        kind, floor = self._options.observation_type, self._floor
        contents = shelves.new_zeros(floor.size, shelves.shape[1], dtype=torch.uint8)
        contents.scatter_(0, shelves, 1).scatter_(0, shelves[: self._options.requests], 2)
        with_robots = contents.gather(0, robots.cell) + 3 * robots.direction + 3  # see `_readings`
        contents.scatter_(0, robots.cell, with_robots.byte())  # a GPU cannot add bytes in place
        if kind == "image":
            return self._image(robots, contents)

        cell = robots.cell.T
        direction = embedding(robots.direction.T, self._one_hot)
        loaded, on_lane = robots.loaded.T[..., None].float(), floor.is_lane[cell, None].float()
        if kind == "image_dict":
            features = torch.cat([direction, on_lane, loaded], 2)
            return {"features": features, "image": self._image(robots, contents)}
        own = [embedding(cell, self._places), loaded, direction, on_lane]
        around = self._around(robots, contents)
        return _as_dict(own, around) if kind == "dict" else torch.cat([*own, around.flatten(2)], 2)

    def _around(self, robots: Robots, contents: Tensor) -> Tensor:
        """`[B, A, W, 7 + bits]`: a robot, its direction and message, a shelf and its request."""
        square = robots.cell.T[..., None] + self._squares[0]
        readings = embedding(_look(contents, square).int(), self._readings)
        if not self._options.msg_bits:
            return readings
        bits = [torch.zeros_like(contents).scatter_(0, robots.cell, x) for x in robots.message]
        messages = torch.stack([_look(bit, square) for bit in bits], 3).float()
        return torch.cat([readings[..., :5], messages, readings[..., 5:]], 3)

    def _image(self, robots: Robots, contents: Tensor) -> Tensor:
        """`[B, A, layers, side, side]`"""
        turned = self._options.image_observation_directional
        offsets = self._squares[robots.direction.T] if turned else self._squares[0]
        square = robots.cell.T[..., None] + offsets
        seen = _look(contents, square)
        robot, shelf = seen >= 3, seen % 3
        layers = {
            "shelves": shelf > 0,
            "requests": shelf == 2,
            "agents": robot,
            "goals": self._floor.is_goal[square],
            "accessible": self._floor.is_inside[square] & ~robot,
        }
        image = torch.stack([layers[name] for name in self._options.image_observation_layers], 2)
        return image.unflatten(3, (self._side, self._side)).float()


def _look(grid: Tensor, square: Tensor) -> Tensor:
    """What a grid `[cells, B]` holds in the cells `[B, A, W]`."""
    return grid.T.gather(1, square.flatten(1)).view(square.shape)


def _as_dict(own: list[Tensor], around: Tensor) -> Tree:
    def cell(reading: Tensor) -> dict[str, Tensor]:
        robot, direction, message, shelf, requested = reading.tensor_split([1, 5, -2, -1], 2)
        parts = {"has_agent": robot, "direction": direction.argmax(2)}
        parts |= {"local_message": message} if message.shape[2] else {}
        return parts | {"has_shelf": shelf, "shelf_requested": requested}

    location, loaded, direction, on_lane = own
    return {
        "self": {
            "location": location.int(),
            "carrying_shelf": loaded.char(),
            "direction": direction.argmax(2),
            "on_highway": on_lane.char(),
        },
        "sensors": tuple(cell(reading) for reading in around.char().unbind(2)),
    }
