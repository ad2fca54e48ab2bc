"""How an array of two or more axes is read: as a vector of unlike numbers, or as a picture."""

from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias

from gymnasium import Space
from gymnasium.spaces import Box

from mappo.spaces import Leaf, leaves
from mappo.trees import Path

Layout: TypeAlias = Literal["vector", "channels_first", "channels_last"]
Layouts: TypeAlias = Mapping[str, Layout]  # by `layout_name`
RunLayouts: TypeAlias = Mapping[str, Layouts]  # by group, and under "" the state's

ALL = "all"  # names every array of a space, and so also a space that is one array
LONG_SIDE = 16
LARGEST_TABLE = 4096  # numbers
WIDEST_CELL = 16.0  # the range of a Box of floats whose entries can share one scale


def layout_name(path: Path) -> str:
    return ".".join(map(str, path)) or ALL


def arrays(space: Space | None) -> Iterator[tuple[str, Leaf]]:
    """Each Box of two or more axes, by name. One inside a list is that of a single item."""
    for leaf in () if space is None else leaves(space):
        entry = leaf.within.entry if leaf.within else leaf
        if isinstance(entry.space, Box) and entry.size and len(entry.shape) > 1:
            yield layout_name(leaf.path), entry


def layout_of(leaf: Leaf, name: str, layouts: Layouts) -> Layout:
    """As `layouts` has it, or else as it is assumed to be."""
    if not isinstance(leaf.space, Box) or not leaf.size or len(leaf.shape) < 2:
        return "vector"
    return layouts.get(name) or layouts.get(ALL) or assumed_layout(leaf)


def pictures_as(layout: Layout, space: Space | None) -> dict[str, Layout]:
    """For a package whose arrays of three or more axes all have one layout."""
    return {name: layout for name, leaf in arrays(space) if len(leaf.shape) > 2}


def assumed_layout(leaf: Leaf) -> Layout:
    """A picture only if its space speaks for one.

    A picture that is read as a vector is learned more slowly. A table that is read as a picture may
    not be learned at all, since its columns then share one scale.
    """
    layout = layout_by_shape(leaf.shape)
    last = len(leaf.shape) > 2 and layout == "channels_last"
    height, width = leaf.shape[-3:-1] if last else leaf.shape[-2:]
    span = float(leaf.space.high.max()) - float(leaf.space.low.min())
    has_cells = span == 255 or span <= (WIDEST_CELL if leaf.array_dtype.kind == "f" else 255)
    is_picture = has_cells or height == width >= LONG_SIDE or leaf.size > LARGEST_TABLE
    return layout if is_picture else "vector"


def layout_by_shape(shape: tuple[int, ...]) -> Layout:
    """Two equal neighbours are the sides. Failing that, the channels are the smaller end.

    Files of formats 1 to 3 state no layouts, and were trained with these.
    """
    if len(shape) == 2:
        return "channels_last" if min(shape) >= LONG_SIDE else "vector"
    a, b, c = shape[-3:]
    return "channels_first" if a != b and (b == c or a < c) else "channels_last"
