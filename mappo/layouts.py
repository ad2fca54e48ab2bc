"""How each block of a space is read: as unlike numbers, as a picture, or as items of one kind."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, TypeAlias

from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from mappo.padding import Padded, Varying
from mappo.spaces import Leaf, children, is_embedded, leaves
from mappo.trees import Path

Layout: TypeAlias = str  # one of `WORDS`, or terms
Layouts: TypeAlias = Mapping[str, Layout]  # by `Block.name`, and under `OUTPUTS` the actor's
RunLayouts: TypeAlias = Mapping[str, Layouts]  # by group, and under "" the state's

VECTOR, ITEMS = "vector", "items"
PICTURES = ("channels_first", "channels_last")
WORDS = (VECTOR, *PICTURES, ITEMS)
ALL = "all"  # names every block of a space, and so also a space that is one block
OUTPUTS = "outputs"
FEWEST_PARTS = 4  # fewer equal parts are as likely to be unlike things, such as place and speed
LONG_SIDE = 16
LARGEST_TABLE = 4096  # numbers
WIDEST_CELL = 16.0  # the range of a Box of floats whose entries can share one scale
_TERM = re.compile(r"(?:([^:]+):)?(?:([1-9]\d{0,8})x)?([1-9]\d{0,8})", re.ASCII)


@dataclass(frozen=True)
class Block:
    """What has a layout: a Box, or equal parts of a Tuple or a Dict."""

    name: str
    path: Path  # of the Box, or of what holds the parts
    space: Any  # the Box, or one part
    keys: tuple[Any, ...] = ()  # of the parts
    in_list: bool = False
    embedded: bool = (
        False  # whether it has one-hots, in a space whose one-hots are too wide to store
    )

    @property
    def is_plain(self) -> bool:
        """Whether it is a Box of one axis, whose layout goes without saying."""
        return not self.keys and len(self.space.shape) == 1

    @property
    def size_text(self) -> str:
        return f"({len(self.keys)} equal parts)" if self.keys else str(self.space.shape)

    @property
    def options(self) -> str:
        """What `fits`, in words."""
        if self.is_plain:
            total = self.space.shape[0]
            return f"vector, or terms as in foes:4x3+2 that add up to its {total} numbers"
        return "vector or items" if self.keys else "vector, channels_first, channels_last or items"

    def fits(self, layout: object) -> bool:
        if not self.is_plain:
            return layout in ((VECTOR, ITEMS) if self.keys else WORDS)
        runs = runs_of(layout, self.name)
        names = [x.name for x in runs if x.count]
        whole = bool(runs) and runs[-1].columns.stop == self.space.shape[0]
        return layout == VECTOR or (whole and len(set(names)) == len(names))


@dataclass(frozen=True)
class Run:
    """One term of a Box of one axis: `count` items end to end, or with 0, plain numbers."""

    name: str
    count: int
    columns: slice

    @property
    def width(self) -> int:
        return (self.columns.stop - self.columns.start) // (self.count or 1)


def layout_name(path: Path) -> str:
    name = ".".join(map(str, path)) or ALL
    return f"observation.{name}" if name == OUTPUTS else name


def state_path(name: str) -> str:
    """A block of the state, as `model.layout` names it."""
    return "state" if name == ALL else f"state.{name}"


def items_name(name: str) -> str:
    """As a term of the outputs, in which a number stands for plain ones."""
    return f"part_{name}" if name.isdecimal() else name.replace("+", "_")


def terms(layout: str) -> list[str]:
    return [term.strip() for term in layout.split("+")]


def runs_of(layout: object, name: str) -> list[Run]:
    """Of `foes:4x3+2`, or none if it is no such text. Unnamed items take their Box's `name`."""
    runs, start = [], 0
    for term in terms(layout) if isinstance(layout, str) else ():
        if not (found := _TERM.fullmatch(term)):
            return []
        count = int(found[2] or 0)
        stop = start + max(count, 1) * int(found[3])
        runs.append(Run((found[1] or name).strip(), count, slice(start, stop)))
        start = stop
    return runs


def recounted(layout: Layout, size: int) -> Layout:
    """Terms with one kind of item, for as many as a Box of this size holds. Others stay."""
    runs, texts = runs_of(layout, ""), terms(layout)
    if len(counted := [i for i, run in enumerate(runs) if run.count]) != 1:
        return layout
    run = runs[index := counted[0]]
    more, rest = divmod(size - runs[-1].columns.stop, run.width)
    if not rest and run.count + more > 0:
        texts[index] = f"{run.name}:{run.count + more}x{run.width}".removeprefix(":")
    return "+".join(texts)


def read_as(
    space: Space | None, choose: Callable[[Block], Layout], root: Path = (), in_list: bool = False
) -> Iterator[tuple[Block, Layout]]:
    """Each block, with the layout that is chosen for it. Items are vectors, and hold no blocks."""

    def walk(part: Space | None, path: Path) -> Iterator[tuple[Block, Layout]]:
        if isinstance(part, Box) and part.shape and all(part.shape):
            block = Block(layout_name(path), path, part, in_list=in_list)
            yield block, choose(block)
        elif isinstance(part, Padded):
            yield from read_as(part.item, choose, (*path, "items"), True)
        elif isinstance(part, Dict | Tuple):
            taken: set[Any] = set()
            for name, keys in () if isinstance(part, Varying) else _equal_parts(part, path):
                embedded = any(x.one_hot for x in leaves(part[keys[0]])) and is_wide()
                block = Block(name, path, part[keys[0]], keys, in_list, embedded)
                yield block, (layout := choose(block))
                taken.update(keys if layout == ITEMS else ())
            for key, child in children(part):
                if key not in taken:
                    yield from walk(child, (*path, key))

    is_wide = cache(lambda: space is not None and is_embedded(leaves(space)))
    return walk(space, root)


def given_layout(block: Block, layouts: Layouts, name: str | None = None) -> Layout | None:
    """The entry under its name, or else that for all, where it fits."""
    if (name := name or block.name) != ALL and name in layouts:
        return layouts[name]
    return layouts[ALL] if block.fits(layouts.get(ALL)) else None


def layouts_in(
    space: Space | None, layouts: Layouts, root: Path = ()
) -> list[tuple[Block, Layout]]:
    """Each block as `layouts` has it, or else as it is assumed to be."""
    return list(read_as(space, lambda x: given_layout(x, layouts) or assumed_layout(x), root))


def stated(read: list[tuple[Block, Layout]]) -> dict[str, Layout]:
    """What a spec or a file keeps, so that nothing is left to be assumed."""
    return {x.name: layout for x, layout in read if layout != VECTOR or not x.is_plain}


def stored_layout(block: Block, stored: Layouts) -> Layout:
    """Files of formats 1 to 3 state none. They read an array by its shape, and had no items."""
    if block.name in stored:
        return stored[block.name]
    return VECTOR if block.keys or block.is_plain else _by_shape(block.space.shape)


def boards(space: Space | None) -> list[Block]:
    """The arrays of three or more axes."""
    found = (block for block, _ in read_as(space, lambda _: VECTOR))
    return [x for x in found if not x.keys and len(x.space.shape) > 2]


def pictures_as(layout: Layout, space: Space | None) -> dict[str, Layout]:
    """For a package whose arrays of three or more axes all have one layout."""
    return {block.name: layout for block in boards(space)}


def assumed_layout(block: Block) -> Layout:
    if not block.keys:
        return VECTOR if block.is_plain else _picture_or_vector(leaves(block.space)[0])
    compound = isinstance(block.space, Dict | Tuple)
    alike = compound or are_numbered(block.keys)  # unlike `place` and `speed`
    inner = leaves(block.space)
    suits = sum(x.size for x in inner) > 1 and all(len(x.shape) < 2 for x in inner)
    suits &= not block.embedded  # the one-hots of items are stored whole
    return ITEMS if len(block.keys) >= FEWEST_PARTS and alike and suits else VECTOR


def _equal_parts(space: Dict | Tuple, path: Path) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """By name, the keys of all parts if those are equal. Or else of each run of equal parts in a
    Tuple, and of each kind in a Dict, such as `foe` for `foe_1` and `foe_2`.
    """
    parts, found = dict(children(space)), dict[Path, list[Any]]()
    if all(x == next(iter(parts.values())) for x in parts.values()):
        kinds = {stem_of(key) for key in parts}
        found = {(): list(parts)} if len(kinds) in (1, len(parts)) else {}
    if not found and isinstance(space, Tuple):
        runs = (list(run) for _, run in groupby(parts, parts.get))
        found = {(f"{run[0]}-{run[-1]}",): run for run in runs}
    elif not found:
        for key in (key for key in parts if stem_of(key) not in parts):
            found.setdefault((stem_of(key) or "numbered",), []).append(key)
    for name, keys in found.items():
        if len(keys) > 1 and all(parts[key] == parts[keys[0]] for key in keys):
            inner = leaves(parts[keys[0]])
            if any(x.size for x in inner) and not any(x.within for x in inner):
                yield layout_name((*path, *name)), tuple(sorted(keys, key=number_of))


def stem_of(key: Any) -> str:
    """A key apart from its last number."""
    return re.sub(r"^[\W_]+|[\W_]+$", "", re.sub(r"[\W_]*\d+(?=\D*$)", "", str(key)))


def are_numbered(keys: tuple[Any, ...]) -> bool:
    """Whether they differ only in their numbers."""
    return len(set(map(stem_of, keys))) <= 1


def number_of(key: Any) -> int:
    """Gymnasium sorts a Dict's keys as text, which puts `job_10` before `job_2`."""
    return int(["0", *re.findall(r"\d+", str(key))][-1])


def _picture_or_vector(leaf: Leaf) -> Layout:
    """A picture only if its space speaks for one.

    A picture that is read as a vector is learned more slowly. A table that is read as a picture may
    not be learned at all, since its columns then share one scale.
    """
    layout = _by_shape(leaf.shape)
    last = len(leaf.shape) > 2 and layout == "channels_last"
    height, width = leaf.shape[-3:-1] if last else leaf.shape[-2:]
    span = float(leaf.space.high.max()) - float(leaf.space.low.min())
    has_cells = span == 255 or span <= (WIDEST_CELL if leaf.array_dtype.kind == "f" else 255)
    is_picture = has_cells or height == width >= LONG_SIDE or leaf.size > LARGEST_TABLE
    return layout if is_picture else "vector"


def _by_shape(shape: tuple[int, ...]) -> Layout:
    """Two equal neighbours are the sides. Failing that, the channels are the smaller end."""
    if len(shape) == 2:
        return "channels_last" if min(shape) >= LONG_SIDE else "vector"
    a, b, c = shape[-3:]
    return "channels_first" if a != b and (b == c or a < c) else "channels_last"
