"""What never changes in a warehouse: its lanes, its goals and the places for shelves."""

import torch
from torch import Tensor

from mappo.errors import UsageError
from mappo.models.replayable import replayable
from mappo_envs.arguments import refusal
from mappo_envs.warehouse.options import MOST_CELLS, WarehouseOptions

STRIDES = ((0, -1), (0, 1), (-1, 0), (1, 0))  # x and y of the directions up, down, left and right


@replayable
class Floor:
    """Cells are numbered row by row. A margin lies around them, for sensors to reach into."""

    def __init__(self, options: WarehouseOptions, device: torch.device | str) -> None:
        self.plan = _usual_plan(options) if options.layout is None else _read(options.layout)
        self.height, self.width = len(self.plan), len(self.plan[0])
        if self.height * self.width > MOST_CELLS:
            raise UsageError(
                f"The warehouse has {self.height:,} x {self.width:,} cells, and this task's limit "
                f"is {MOST_CELLS:,}. Lower shelf_rows, shelf_columns or column_height, or give a "
                "smaller layout."
            )
        self._margin = margin = max(options.sensor_range, 1)
        self.row_length = self.width + 2 * margin
        blank = [" " * self.row_length] * margin
        marks = "".join([*blank, *(row.center(self.row_length) for row in self.plan), *blank])
        self.size = len(marks)

        def cells(kinds: str) -> list[int]:
            return [cell for cell, mark in enumerate(marks) if mark in kinds]

        def flags(kinds: str) -> Tensor:
            return torch.tensor([mark in kinds for mark in marks], device=device)

        def beyond(cell: int, x: int, y: int) -> int:
            target = cell + y * self.row_length + x
            return cell if marks[cell] == " " or marks[target] == " " else target

        self.goals = cells("g")
        self.cells = torch.tensor(cells(".gx"), device=device)
        self.homes = torch.tensor(cells("x"), device=device)  # where the shelves start
        self.is_inside, self.is_lane, self.is_goal = flags(".gx"), flags(".g"), flags("g")
        ahead = [[beyond(cell, *stride) for stride in STRIDES] for cell in range(self.size)]
        self.ahead = torch.tensor(ahead, device=device)  # [cells, 4] the cell itself at a wall

    def place(self, cell: int) -> tuple[int, int]:
        """A cell's x and y, from the top left."""
        y, x = divmod(cell, self.row_length)
        return x - self._margin, y - self._margin


def _usual_plan(options: WarehouseOptions) -> list[str]:
    """Blocks of shelves, two wide. The one above the goals is left out, for robots to queue in."""
    full = "." + "xx." * options.shelf_columns
    middle, lane = len(full) // 2, "." * len(full)
    last = full[: middle - 1] + ".." + full[middle + 1 :]
    plan = [lane]
    for row in [full] * (options.shelf_rows - 1) + [last]:
        plan += [row] * options.column_height + [lane]
    return [*plan, lane[: middle - 1] + "gg" + lane[middle + 1 :]]


def _read(layout: object) -> list[str]:
    plan = layout.lower().replace(" ", "").split() if isinstance(layout, str) else []
    marks = set("".join(plan))
    if len({len(row) for row in plan}) != 1 or not {"g", "x"} <= marks <= {".", "g", "x"}:
        expected = "lines of equal length, with x for a shelf, g for a goal and . for a lane"
        raise refusal("layout", layout, f"{expected}. It needs a shelf and a goal")
    return plan
