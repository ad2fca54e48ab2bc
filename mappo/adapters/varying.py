"""Lists, graphs and `OneOf`s, between the environment's own form and that of `mappo.padding`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Graph, GraphInstance, OneOf, Sequence, Tuple

from mappo.adapters.old_gym import as_gymnasium
from mappo.adapters.space_error import SpaceError
from mappo.errors import UsageError
from mappo.padding import Padded, PaddedGraph, PaddedOneOf, Varying
from mappo.spaces import Leaf, Simplex, children, is_simplex
from mappo.trees import Path, Tree, tree_items, tree_map

_AS_DECLARED = "Return what the space declares, or change the space."
MOST_NUMBERS = 1 << 24  # in one padded list


@dataclass(frozen=True)
class Capacities:
    """For the spaces that state none."""

    items: int | None = None
    edges: int | None = None  # as many as `items` if None


@dataclass
class TooMany(SpaceError):
    count: int = 0


def padded_space(space: Any, capacities: Capacities, name: str) -> Space:
    """The space with each part of varying size padded. It is `space` itself if it has none."""

    def inner(child: Any, step: str) -> Space:
        return padded_space(as_gymnasium(child), capacities, name + step)

    if isinstance(space, Varying):
        return space
    if isinstance(space, Dict | Tuple):
        parts = [(key, inner(child, f"[{key!r}]")) for key, child in children(space)]
        if all(part is space[key] for key, part in parts):
            return space
        return Dict(parts) if isinstance(space, Dict) else Tuple(part for _, part in parts)
    if isinstance(space, OneOf):
        return PaddedOneOf(inner(option, "[1]") for option in space.spaces)
    if hasattr(space, "child_space") and hasattr(space, "max_len"):  # RLlib's Repeated
        item, room = inner(space.child_space, "[i]"), max(int(space.max_len), 1)
        return Padded(item, _bounded(room, item, name, "the space's max_len"), "list")
    if not isinstance(space, Sequence | Graph):
        return Simplex(space.shape, space.dtype) if is_simplex(space) else space
    if (most := capacities.items) is None:
        what = "items that it" if isinstance(space, Sequence) else "nodes or edges that it"
        raise UsageError(
            f"{name} is a {type(space).__name__} space, which states no largest size. Set "
            f"env.max_items to the most {what} can hold, as in env.max_items=32."
        )
    if isinstance(space, Sequence):
        item, form = inner(space.feature_space, "[i]"), "stack" if space.stack else "tuple"
        return Padded(item, _bounded(most, item, name, "env.max_items"), form)
    node = inner(space.node_space, ".nodes[i]")
    edge = None if space.edge_space is None else inner(space.edge_space, ".edges[i]")
    nodes = _bounded(most, node, name, "env.max_items")
    edges = _bounded(capacities.edges or most, edge, name, "env.max_edges")
    return PaddedGraph(node, edge, nodes, edges)


def _bounded(capacity: int, item: Space | None, name: str, key: str) -> int:
    """Asked before the padded space is made, since its bounds alone could fill the memory."""
    if (numbers := capacity * (1 + _size(item))) > MOST_NUMBERS:
        raise UsageError(
            f"{name}: room for {capacity:,} items takes {numbers:,} numbers in every observation, "
            f"and the most is {MOST_NUMBERS:,}. Lower {key}."
        )
    return capacity


def _size(space: Any) -> int:
    if isinstance(space, Dict | Tuple):
        return sum(_size(child) for _, child in children(space))
    return prod(getattr(space, "shape", None) or ())


def as_dict_space(space: Any) -> Dict | None:
    """A Dict with the keys of the space's values, if they are dicts. A stack of dicts is one."""
    if isinstance(space, Sequence) and space.stack:
        space = space.feature_space
    return space if isinstance(space, Dict) else None


def entries(leaf: Leaf, value: Any) -> Iterator[tuple[tuple[int, ...], str, Any]]:
    """What a padded leaf holds of the native list, graph or `OneOf` that it lies `within`.

    Each entry comes with its index in the leaf, and with its name as the user would index it.
    """
    within = leaf.within
    assert within is not None
    return _entries(within.space, leaf.path[len(within.path) :], value, within.name)


def _entries(
    space: Any, path: Path, value: Any, name: str
) -> Iterator[tuple[tuple[int, ...], str, Any]]:
    if not path:
        yield (), name, value
        return
    if isinstance(space, Padded):
        items = _listed(space.item, value, space.form == "stack", name)
        _require_room(space, len(items), "items", name)
        named = [(f"{name}[{i}]", item) for i, item in enumerate(items)]
    elif isinstance(space, PaddedGraph):
        named = _graph_part(space, path[0], value, name)
        space, path = space[path[0]], path[1:]
    elif isinstance(space, PaddedOneOf):
        option, chosen = _option(space, value, name)
        named = [(f"{name}[1]", chosen)] if option == path[0] else []
        space, path = space[path[0]], path[1:]
    else:
        part = _part(value, path[0], name)
        yield from _entries(space[path[0]], path[1:], part, f"{name}[{path[0]!r}]")
        return
    for i, (item_name, item) in enumerate(named):
        if path[0] == "present":
            yield (i,), item_name, True
        else:
            for index, inner_name, entry in _entries(space.item, path[1:], item, item_name):
                yield (i, *index), inner_name, entry


def _part(value: Any, key: Any, name: str) -> Any:
    try:
        return value[key]
    except (KeyError, IndexError, TypeError):
        expected, got = "the space declares this part", "a value without it"
        raise SpaceError(f"{name}[{key!r}]", expected, got, _AS_DECLARED) from None


def _listed(item: Any, value: Any, stacked: bool, name: str) -> list[Any]:
    """The items one by one, also if they are `stacked` as one array for each of their parts."""
    by_part = isinstance(value, Mapping if isinstance(item, Dict) else tuple) and len(value) > 0
    if stacked and by_part and isinstance(item, Dict | Tuple) and not isinstance(item, Varying):
        columns = {
            key: _listed(child, _part(value, key, name), True, f"{name}[{key!r}]")
            for key, child in children(item)
        }
        if len(lengths := {len(column) for column in columns.values()}) > 1:
            got = f"parts with {' and '.join(map(str, sorted(lengths)))} rows"
            raise SpaceError(name, "each part needs one row per item", got, _AS_DECLARED)
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
    is_list = isinstance(value, Collection) and not isinstance(value, Mapping | str)
    if not is_list or getattr(value, "ndim", 1) == 0:
        raise SpaceError(name, "the space declares a list", f"{value!r:.60}", _AS_DECLARED)
    return list(value)


def _require_room(space: Padded, count: int, what: str, name: str) -> None:
    if count <= space.capacity:
        return
    cure = "Raise env.max_items."
    if what == "edges":
        cure = "Raise env.max_edges, which is env.max_items unless it is set."
    elif space.form == "list":
        cure = "Raise the space's own max_len, which counts in the place of env.max_items."
    expected = f"there is room for {space.capacity} {what}"
    raise TooMany(name, expected, str(count), cure, count=count)


def _graph_part(space: PaddedGraph, part: str, value: Any, name: str) -> list[tuple[str, Any]]:
    """The "nodes" or the "edges", each with its name."""
    if isinstance(value, Mapping) and "nodes" in value:
        value = [value.get(field) for field in GraphInstance._fields]
    if not isinstance(value, tuple | list) or len(value) != 3:
        expected = "the space declares a GraphInstance(nodes, edges, edge_links)"
        raise SpaceError(name, expected, f"{value!r:.60}", _AS_DECLARED)
    given_nodes, given_edges, given_links = (() if x is None else x for x in value)
    nodes = _listed(space.node, given_nodes, True, f"{name}.nodes")
    _require_room(space.nodes, len(nodes), "nodes", name)
    if part == "nodes":
        return [(f"{name}.nodes[{i}]", node) for i, node in enumerate(nodes)]
    links = _links(given_links, len(nodes), f"{name}.edge_links")
    _require_room(space.edges, len(links), "edges", name)
    edges = [None] * len(links)
    if space.edge is not None:
        edges = _listed(space.edge, given_edges, True, f"{name}.edges")
    if len(edges) != len(links):
        got = f"{len(edges)} edges and {len(links)} links"
        raise SpaceError(name, "each edge needs one row of edge_links", got, _AS_DECLARED)
    pairs = enumerate(zip(links, edges, strict=True))
    return [(f"{name}.edges[{i}]", {"ends": ends, "features": x}) for i, (ends, x) in pairs]


def _links(given: Any, nodes: int, name: str) -> np.ndarray:
    try:
        links = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        links = None
    if links is None or (links.size and (links.ndim != 2 or links.shape[1] != 2)):
        got = f"{given!r:.60}" if links is None else str(links.shape)
        raise SpaceError(name, "the space declares shape (edges, 2)", got, _AS_DECLARED)
    if (wrong := (links < 0) | (links >= nodes) | (links != links.round())).any():
        cure = "Number the nodes from 0, in the order of their rows."
        got = f"a link to node {links[wrong][0]:g}"
        raise SpaceError(name, f"the graph has {nodes} nodes", got, cure)
    return links.astype(np.int64).reshape(-1, 2)


def _option(space: PaddedOneOf, value: Any, name: str) -> tuple[int, Any]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not is_pair or np.ndim(value[0]) or value[0] not in range(len(space)):
        expected = f"the space declares (index, value), with an index below {len(space)}"
        raise SpaceError(name, expected, f"{value!r:.60}", _AS_DECLARED)
    return int(value[0]), value[1]


def unpadded(space: Any, tree: Tree) -> Any:
    """One padded value, given as a tree of arrays, as the environment would give it."""
    if isinstance(space, Padded):
        rows = np.flatnonzero(tree["present"])
        if space.form == "stack":
            return _stack(space.item, tree_map(lambda x: x[rows], tree["items"]))
        items = _each(space.item, tree["items"], rows)
        return items if space.form == "list" else tuple(items)
    if isinstance(space, PaddedGraph):
        nodes, edges = (unpadded(part, tree[key]) for key, part in children(space))
        if not len(edges["ends"]):
            return GraphInstance(nodes, None, None)
        return GraphInstance(nodes, edges.get("features"), edges["ends"])
    if isinstance(space, PaddedOneOf):
        index = int(np.argmax([option["present"][0] for option in tree]))
        return index, _each(space.options[index], tree[index]["items"], [0])[0]
    if isinstance(space, Dict | Tuple):
        return _nested(space, [unpadded(child, tree[key]) for key, child in children(space)])
    return np.array(tree, space.dtype)[()]


def _each(item: Space, tree: Tree, rows: Any) -> list[Any]:
    return [unpadded(item, tree_map(lambda x, row=row: x[row], tree)) for row in rows]


def _stack(item: Any, tree: Tree) -> Any:
    """As Gymnasium stacks values: one array for each leaf, and a tuple of what varies in size."""
    if isinstance(item, Varying):
        return tuple(_each(item, tree, range(len(tree_items(tree)[0][1]))))
    if isinstance(item, Dict | Tuple):
        return _nested(item, [_stack(child, tree[key]) for key, child in children(item)])
    return tree.astype(item.dtype)


def _nested(space: Dict | Tuple, parts: list[Any]) -> Any:
    return dict(zip(space.spaces, parts, strict=True)) if isinstance(space, Dict) else tuple(parts)
