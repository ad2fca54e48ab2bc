"""What the players see: a list of the foods and the players nearby, or a grid."""

from math import inf

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from mappo.models.replayable import replayable
from mappo_envs.foraging.field import Field
from mappo_envs.foraging.options import ForagingOptions

NOTHING = (-1, -1, 0)  # the row, the column and the level of an empty entry


@replayable
class ListSight:
    """The foods in sight, then the observer, then the other players in sight.

    Places count from the top left corner of what the observer sees of the field.
    """

    def __init__(self, options: ForagingOptions, field: Field) -> None:
        self._options, self._field, like = options, field, field.things
        F, A, envs = options.max_num_food, options.players, like.shape[-1]
        food, player = _highest_levels(options)
        corner, width = [n - 1 for n in options.field_size], 2 + options.observe_agent_levels
        low, high = (
            NOTHING * F + NOTHING[:width] * A,
            [*corner, food] * F + [*corner, player][:width] * A,
        )
        self.space = Box(np.array(low, np.float32), np.array(high, np.float32))

        order = [[*range(F), F + a, *(F + x for x in range(A) if x != a)] for a in range(A)]
        self._order = torch.tensor(order, device=like.device).flatten()
        self._sight = like.new_tensor(options.sight)
        self._reach = like.new_tensor([[options.sight], [options.sight], [inf]])
        self._nothing = like.new_tensor(NOTHING).unsqueeze(1)
        self._least_middle = like.new_tensor([0] * F + [options.sight] * A).view(-1, 1, 1)
        self._observer = field.players.unsqueeze(1)
        self._observer_place = field.player_place.unsqueeze(1)
        # An entry that may be hidden while a later one is not, and the length of its list from it.
        lists = ((0, F), (F + 1, F + A))
        self._tails = [(x, end - x) for start, end in lists for x in range(start, end - 1)][::-1]
        shown = [x for x in range(3 * (F + A)) if x < 3 * F or x % 3 < width]
        self._shown = torch.tensor(shown, device=like.device)
        self.seen = like.new_zeros(envs, A, len(shown))

    def look(self) -> None:
        field, (envs, A, _) = self._field, self.seen.shape
        things = field.things.index_select(0, self._order).view(A, -1, 3, envs)
        place, level = things.split_with_sizes([2, 1], 2)
        # As in lbforaging, the square in which players are seen slides away from the top and left
        # edges. So from there they are seen further off than food is.
        middle = self._observer_place.maximum(self._least_middle)
        near = middle.sub_(place).abs_().amax(2, keepdim=True).le_(self._sight)
        hidden = near.mul_(level).eq_(field.zero)  # [A, N, 1, B]

        things -= (self._observer - self._reach).relu_()  # the corner, with a level of 0
        things.lerp_(self._nothing, hidden)
        for entry, length in self._tails:  # a hidden entry goes to the end of its list
            tail = things.narrow(1, entry, length)
            tail.lerp_(tail.roll(-1, 1), hidden.narrow(1, entry, 1))
        things = things.view(A, -1, envs)
        if not self._options.observe_agent_levels:
            things = things.index_select(1, self._shown)
        self.seen.copy_(things.permute(2, 0, 1))


@replayable
class GridSight:
    """A square around the observer, in three layers: players' levels, foods' levels, free cells."""

    def __init__(self, options: ForagingOptions, field: Field) -> None:
        self._options, self._field, like = options, field, field.things
        food, player = _highest_levels(options)
        side = 2 * options.sight + 1
        high = np.array([player, food, 1], np.float32).repeat(side**2).reshape(3, side, side)
        self.space = Box(0, high)
        self._offsets = like.new_tensor(range(side)).unsqueeze(1) - options.sight
        self.seen = like.new_zeros(like.shape[-1], options.players, 3, side, side)

    def look(self) -> None:
        options, field = self._options, self._field
        rows = field.players[:, 0, None, None] + self._offsets[:, None]  # [A, side, 1, B]
        columns = field.players[:, 1, None, None] + self._offsets  # [A, 1, side, B]
        height, width = options.field_size
        inside = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))

        def levels(things: Tensor) -> Tensor:
            layer = torch.zeros_like(inside, dtype=things.dtype)
            for row, column, level in things:  # the last player in a cell hides the others
                layer = level.where((rows == row) & (columns == column), layer)
            return layer

        player, food = levels(field.players), levels(field.foods)
        shown = player if options.observe_agent_levels else player.clamp(max=1)
        free = inside & (player + food == 0)
        self.seen.copy_(torch.stack([shown, food, free.float()], 1).movedim(-1, 0))


def _highest_levels(options: ForagingOptions) -> tuple[int, int]:
    """Of a food and of a player, as they are shown."""
    food = max(options.max_food_level or [sum(sorted(options.max_player_level)[:3])])
    return food, max(options.max_player_level) if options.observe_agent_levels else 1
