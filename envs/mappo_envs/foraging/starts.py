"""Where the players and the foods of a new episode stand, and their levels."""

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo_envs.draws import countdown, distinct
from mappo_envs.foraging.field import Field
from mappo_envs.foraging.options import ForagingOptions


@replayable
class Starts:
    """Food lies off the edge and over two steps from other food, so that no cell touches two."""

    def __init__(self, options: ForagingOptions, field: Field) -> None:
        self._options, self._field, like = options, field, field.things
        (height, width), A, F = options.field_size, options.players, options.max_num_food
        self._rows, self._columns = InnerLines(height, like), InnerLines(width, like)
        self._inner_cells = self._rows.numbers[:, None] * width + self._columns.numbers
        # [rows, columns, B] each. To allocate these in every step costs more than to fill them.
        self._free, self._scratch = like.new_zeros(2, height - 2, width - 2, like.shape[-1])
        self._cells_left = countdown(height * width, A, like)
        self._width, self._last_row, self._two = like.new_tensor([width, height - 1, 2])
        self._player_levels = Levels(options.min_player_level, options.max_player_level, like)
        most = options.max_food_level or options.min_food_level
        self._food_levels = Levels(options.min_food_level, most, like)
        self._shares = [A, A, 2 * F, 0 if options.force_coop else F]  # of the random numbers
        self._uniform = like.new_zeros(sum(self._shares), like.shape[-1])

    def draw(self, generator: torch.Generator) -> None:
        options, field = self._options, self._field
        uniform = self._uniform.uniform_(generator=generator).split_with_sizes(self._shares)
        players = distinct(uniform[0], self._cells_left)
        cells = torch.cat([*self._food_cells(players, uniform[2]), players])
        torch.div(cells, self._width, rounding_mode="trunc", out=field.row)
        torch.addcmul(cells, field.row, self._width, value=-1, out=field.column)

        least, choices = self._player_levels.deal(players, generator)
        level = torch.add((uniform[1] * choices).floor_(), least, out=field.player_level)
        least, choices = self._food_levels.deal(field.food_level, generator)
        if options.max_food_level is None:
            most = (level.topk(3, 0, largest=False).values if len(level) > 3 else level).sum(0)
        else:
            most = least + choices - 1
        level = most if options.force_coop else (uniform[3] * (most - least + 1)).floor_() + least
        field.food_level.copy_(field.food_row).lt_(self._last_row).mul_(level)

    def _food_cells(self, players: Tensor, uniform: Tensor) -> list[Tensor]:
        """`[1, B]` for each food, in reading order. One that finds no room is on the last row."""
        rows, columns, zero = self._rows, self._columns, self._field.zero
        (first, *others), scratch = players, self._scratch
        free = torch.ne(first, self._inner_cells, out=self._free)
        for player in others:
            free *= torch.ne(player, self._inner_cells, out=scratch)
        numbers, cells = list(uniform), list[Tensor]()
        while numbers:
            row = rows.pick(free.sum(1), numbers.pop())
            down = (rows.numbers - row).abs_().unsqueeze(1)
            in_row = torch.mul(free, down.clone().eq_(zero), out=scratch).sum(0)
            column = columns.pick(in_row, numbers.pop())
            if numbers:
                across = (columns.numbers - column).abs_()
                free *= torch.add(down, across, out=scratch).gt_(self._two)
            cell = column.addcmul_(row, self._width)
            for index, other in enumerate(cells):  # an insertion sort
                cells[index], cell = other.minimum(cell), other.maximum(cell)
            cells.append(cell)
        return cells


@replayable
class InnerLines:
    """The rows or the columns that are not on the edge."""

    def __init__(self, lines: int, like: Tensor) -> None:
        self.numbers = like.new_tensor(range(1, lines - 1)).unsqueeze(1)
        self._sum_before = like.new_ones(lines - 1, lines - 2).tril(-1)  # faster than `cumsum`

    def pick(self, weights: Tensor, uniform: Tensor) -> Tensor:
        """`[1, B]`: a line by its weight `[lines, B]`, or the far edge if all are 0."""
        before = self._sum_before.mm(weights)  # from 0 to the total
        return before.le_(uniform * before[-1]).sum(0, keepdim=True)


@replayable
class Levels:
    """The least level of each player, or of each food, and how many levels it may have."""

    def __init__(self, least: list[int], most: list[int], like: Tensor) -> None:
        low, high = like.new_tensor([least, most]).unsqueeze(2)
        self._ranges = low, high - low + 1
        self._alike = len(set(zip(least, most, strict=True))) == 1
        self._left = countdown(len(least), len(least), like)

    def deal(self, like: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
        """Both, in an order of each environment's own."""
        if self._alike:
            return self._ranges
        order = distinct(like.new_empty(like.shape).uniform_(generator=generator), self._left)
        return tuple(x.take(order.long()) for x in self._ranges)
