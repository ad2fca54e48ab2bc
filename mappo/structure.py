"""A space as the default models take it: plain leaves, pictures, items, and what points at them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from mappo.errors import UsageError
from mappo.layouts import (
    ITEMS,
    PICTURES,
    VECTOR,
    Layout,
    Layouts,
    are_numbered,
    items_name,
    layout_name,
    layouts_in,
    runs_of,
    terms,
)
from mappo.padding import Padded, PaddedGraph, PaddedOneOf
from mappo.spaces import Leaf, children, choices, leaves
from mappo.trees import Path


@dataclass(frozen=True)
class RowsSpec:
    """A fixed number of items: equal parts, the first axis of a Box, or a run in a flat one."""

    name: str
    item: Space
    count: int
    path: Path
    keys: tuple[Any, ...] = ()  # of the equal parts
    columns: slice | None = None  # of the run


@dataclass(frozen=True)
class Structure:
    """All that is outside the space's lists and graphs."""

    flat: list[Leaf]  # all but the grids, so also those of the rows
    grids: list[tuple[Leaf, Layout]]
    rows: list[RowsSpec]


def structure(space: Space, layouts: Layouts, root: Path = ()) -> Structure:
    """`root` is the path of `space` in the space whose blocks `layouts` names."""
    flat = {x.path: x for x in leaves(space) if not x.within}
    grids, rows = [], []
    for block, layout in (x for x in layouts_in(space, layouts, root) if not x[0].in_list):
        path, name = block.path[len(root) :], items_name(block.name)
        if layout in PICTURES:
            grids.append((flat.pop(path), layout))
        elif layout == ITEMS and block.keys:
            rows.append(RowsSpec(name, block.space, len(block.keys), path, block.keys))
        elif layout == ITEMS:
            rows.append(
                RowsSpec(name, _item(block.space.low, block.space.high), flat[path].shape[0], path)
            )
        for run in (run for run in runs_of(layout, block.name) if run.count):
            ends = (
                x[run.columns].reshape(run.count, -1) for x in (block.space.low, block.space.high)
            )
            rows.append(
                RowsSpec(items_name(run.name), _item(*ends), run.count, path, (), run.columns)
            )
    return Structure([x for x in flat.values() if x.size], grids, rows)


def _item(low: np.ndarray, high: np.ndarray) -> Box:
    """The Box that holds each row of these bounds."""
    return Box(low.min(0), high.max(0), dtype=low.dtype)  # type: ignore[arg-type]


def item_counts(space: Space, layouts: Layouts, any_list: bool = True) -> dict[str, int]:
    """By name, what actions can point at. Without `any_list`, lists that state their own size."""
    counts = [(x.name, x.count) for x in structure(space, layouts).rows]
    counts += [(k, x.capacity) for k, x in _lists(space, ()) if any_list or x.form == "list"]
    for name, times in Counter(name for name, _ in counts).most_common(1):
        if times > 1:
            raise UsageError(f"Two kinds of item are named {name!r}. Rename one in model.layout.")
    return dict(counts)


def _lists(space: Space, path: Path) -> Iterator[tuple[str, Padded]]:
    if isinstance(space, Padded | PaddedGraph):
        yield items_name(layout_name(path)), space if isinstance(space, Padded) else space.nodes
    elif isinstance(space, Dict | Tuple) and not isinstance(space, PaddedOneOf):
        for key, child in children(space):
            yield from _lists(child, (*path, key))


def output_sizes(actions: Space) -> list[int]:
    """The parts of an actor's outputs: each discrete choice, and then each Box."""
    return choices(actions) + [x.size for x in leaves(actions) if isinstance(x.space, Box)]


def assumed_outputs(space: Space, layouts: Layouts, actions: Space) -> Layout:
    """A part of the action points at the only items that are as many as its outputs.

    Names such as `north` and `east` do not tell which output is whose, so none points at those.
    """
    counts, found = item_counts(space, layouts, any_list=False), []
    named = {x.name for x in structure(space, layouts).rows if not are_numbered(x.keys)}
    for size in output_sizes(actions):
        names = [name for name, count in counts.items() if count == size > 1]
        found.append(names[0] if len(names) == 1 and names[0] not in named else size)
    return "+".join(map(str, found)) if any(isinstance(x, str) for x in found) else VECTOR


def output_terms(layout: object, counts: dict[str, int]) -> list[tuple[str | None, int]]:
    """Of `5+enemies`: the items that each term points at, if any, and its number of outputs."""
    found = terms(layout) if isinstance(layout, str) else []
    if not all(x in counts or (x.isdecimal() and len(x) < 10) for x in found):
        return []
    return [(x, counts[x]) if x in counts else (None, int(x)) for x in found]


def outputs_fit(layout: object, space: Space, layouts: Layouts, actions: Space) -> bool:
    sizes = [size for _, size in output_terms(layout, item_counts(space, layouts))]
    return layout == VECTOR or (bool(sizes) and sum(sizes) == sum(output_sizes(actions)))
