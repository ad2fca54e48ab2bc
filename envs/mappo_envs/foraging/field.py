"""The state of the fields, under the names that the rules use for its parts.

A step is many small operations. They are fastest in float32 with the environments on the last
axis, so whole numbers are floats here, and a comparison in place, such as `eq_`, gives 0 or 1.
"""

import torch

from mappo.models.replayable import replayable
from mappo_envs.foraging.options import ForagingOptions


@replayable
class Field:
    """The `N` things are `F` foods and then `A` players. A food of level 0 is not there."""

    def __init__(self, options: ForagingOptions, envs: int, device: torch.device | str) -> None:
        sizes = [options.max_num_food, options.players]
        self.things = torch.zeros(sum(sizes), 3, envs, dtype=torch.float32, device=device)
        self.row, self.column, self.level = self.things.unbind(1)  # [N, B] each
        self.foods, self.players = self.things.split(sizes)  # [F, 3, B] and [A, 3, B]
        self.food_place, self.player_place = self.things[:, :2].split(sizes)
        self.food_level, self.player_level = self.level.split(sizes)
        self.food_row = self.row[: options.max_num_food]
        self.zero, self.one = self.things.new_tensor([0, 1])  # torch would convert a Python number
