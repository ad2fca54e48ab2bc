"""Observation trees as network inputs: one normalised vector, normalised grids, and lists."""

from itertools import accumulate
from math import ceil, gcd, prod
from operator import itemgetter

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor, nn
from torch.nn import functional

from mappo.models.embedding import Features, SparseFeatures, is_embedded
from mappo.models.moments import RunningMoments
from mappo.models.replayable import replayable
from mappo.padding import Padded, PaddedGraph
from mappo.spaces import Leaf, children, leaves, nest
from mappo.system.ranks import ALONE, Ranks
from mappo.trees import Path, Tree, tree_get, tree_map

CLIP = 10.0  # standard deviations
LARGEST_SIDE = 128  # larger images are averaged down first
BLOCK = 1 << 21  # numbers that the statistics take in at a time on a CPU, for its cache
GRID_SAMPLE = 1 << 22  # numbers per update from which a grid's statistics are taken


@replayable
class Featurizer(nn.Module):
    """Has statistics but no weights, so its vector is made once, when the step is collected."""

    offsets: Tensor
    lowest: Tensor
    highest: Tensor

    def __init__(self, space: Space, normalize: bool) -> None:
        super().__init__()
        self.space, self.normalize = space, normalize
        self.leaves = leaves(space)
        self.block = BLOCK
        self.frozen = False  # whether training leaves the statistics as they are
        self.grids = nn.ModuleList(Grid(leaf, normalize) for leaf in self.leaves if is_grid(leaf))
        self.lists = nn.ModuleList(_lists(space, (), normalize))
        self.reads_tree = not all(map(is_flat, self.leaves))  # the vector leaves something out
        flat = [leaf for leaf in self.leaves if leaf.size and is_flat(leaf)]
        self._numbers = _buckets([x for x in flat if not x.one_hot and not _is_binary(x)])
        self._bits = _buckets([x for x in flat if not x.one_hot and _is_binary(x)])
        self._categories = _buckets([x for x in flat if x.one_hot])
        self.width = sum(leaf.flat_width for leaf in flat)
        self.sparse = is_embedded(self.leaves)
        self.moments = RunningMoments(sum(x.size for bucket in self._numbers for x in bucket))

        categories = [leaf for bucket in self._categories for leaf in bucket]
        edges = torch.tensor([0, *accumulate(n for leaf in categories for n in leaf.choices)])
        starts = torch.tensor([s for leaf in categories for s in leaf.starts], dtype=torch.long)
        self._one_hot_width = int(edges[-1])
        self.register_buffer("offsets", edges[:-1] - starts, persistent=False)
        self.register_buffer("lowest", edges[:-1].clone(), persistent=False)
        self.register_buffer("highest", edges[1:] - 1, persistent=False)
        for index, leaf in enumerate(self.leaves):
            if len(set(leaf.starts)) > 1:
                blank = torch.tensor(leaf.blank)
                self.register_buffer(f"starts_{index}", blank, persistent=False)
            if leaf.dtype.is_floating_point and _is_partly_bounded(leaf.space):
                ends = np.where([leaf.space.bounded_below, leaf.space.bounded_above], np.inf, 1)
                self.register_buffer(f"ends_{index}", torch.tensor(ends).float(), persistent=False)

    @property
    def moves(self) -> bool:
        """Whether it has statistics that training will change."""
        has_any = any(isinstance(x, RunningMoments) and len(x.shift) for x in self.modules())
        return has_any and self.normalize and not self.frozen

    def forward(self, tree: Tree, observed: Tensor, masked: bool = True) -> Features:
        """`[..., width]` for `observed [...]`, with zeros where that is false, if `masked`."""
        parts = []
        if self._numbers:
            numbers = _gather(tree, self._numbers, observed.ndim, torch.float32)
            parts.append(self.moments(numbers).clamp_(-CLIP, CLIP) if self.normalize else numbers)
        if self._bits:
            parts.append(_gather(tree, self._bits, observed.ndim, torch.float32))
        if not self._categories:
            return self._vector(parts, observed, masked)
        places = _gather(tree, self._categories, observed.ndim, torch.long) + self.offsets
        places.clamp_(self.lowest, self.highest)
        if self.sparse:
            return SparseFeatures(
                self._vector(parts, observed, masked),
                torch.where(observed[..., None], places, -1) if masked else places,
                self.moments.shift.new_zeros(*observed.shape, 0, self._one_hot_width),
            )
        blank = self.moments.shift.new_zeros(*observed.shape, self._one_hot_width)
        return self._vector([*parts, blank.scatter_(-1, places, 1.0)], observed, masked)

    def _vector(self, parts: list[Tensor], observed: Tensor, masked: bool) -> Tensor:
        if not parts:
            return self.moments.shift.new_zeros(*observed.shape, 0)
        return torch.where(observed[..., None], joined(parts), 0.0) if masked else joined(parts)

    def blank_absent(self, tree: Tree, observed: Tensor) -> Tree:
        """The tree with harmless values where it is not observed: NaN times zero is NaN."""
        parts = []
        for index, leaf in enumerate(self.leaves):
            value = tree_get(tree, leaf.path)
            absent = ~observed.reshape(*observed.shape, *[1] * len(leaf.shape))
            if len(set(leaf.starts)) > 1:
                blank = self.get_buffer(f"starts_{index}")
            else:
                blank = value.new_full((), leaf.starts[0] if leaf.starts else 0)
            parts.append(torch.where(absent, blank, value))
        return nest(self.space, parts)

    def hide_allowed_infinity(self, index: int, x: Tensor, axes: int) -> Tensor:
        """Leaf `index` with finite rows, but for those with NaN or an infinity outside its Box."""
        ends = self._buffers.get(f"ends_{index}")  # [2, *shape], finite where there is no bound
        if ends is not None:
            return x.clamp(-ends[0], ends[1])
        if self.leaves[index].space.is_bounded():
            return x
        norms = torch.linalg.vector_norm(x.unsqueeze(axes).flatten(axes), dim=-1)  # with no copy
        return norms.clamp(max=1)  # which keeps NaN

    def fit(self, tree: Tree, observed: Tensor) -> None:
        """Forget the statistics, and learn them from these observations alone."""
        for moments in self.modules():
            if isinstance(moments, RunningMoments):
                moments.load_state_dict(RunningMoments(len(moments.shift)).state_dict())
        self.update(tree, observed)

    def update(self, tree: Tree, observed: Tensor, ranks: Ranks = ALONE) -> None:
        """Learn the statistics from the real observations."""
        if not self.normalize:
            return
        if self._numbers:
            steps = max(1, self.block // (observed[0].numel() * len(self.moments.shift)))
            for start in range(0, len(observed), steps):  # so that no copy is as large as a rollout
                rows = slice(start, start + steps)
                block = tree_map(itemgetter(rows), tree)
                numbers = _gather(block, self._numbers, observed.ndim, torch.float32)
                self.moments.update(numbers, observed[rows], ranks, markers=True)
        for grid in self.grids:
            assert isinstance(grid, Grid)
            grid.update(tree, observed, ranks)
        for items in self.lists:
            assert isinstance(items, Items)
            items.update(tree, observed, ranks)


@replayable
class Items(nn.Module):
    """The items of one padded list. They share their statistics, in which padding has no part."""

    def __init__(self, item: Space, path: Path, normalize: bool, part: Path = ()) -> None:
        super().__init__()
        self.path, self.part = path, part  # `part` is where `item` lies in each of the list's items
        self.featurizer = Featurizer(item, normalize)
        self.edges: Path | None = None  # where its edges are, if the items are a graph's nodes

    def forward(self, tree: Tree) -> tuple[Tree, Features, Tensor]:
        """The items `[..., capacity, ...]`, their features, and which of them are present."""
        items, present = self._read(tree)
        return items, self.featurizer(items, present), present

    def update(self, tree: Tree, observed: Tensor, ranks: Ranks) -> None:
        items, present = self._read(tree)
        self.featurizer.update(items, present & observed[..., None], ranks)

    def _read(self, tree: Tree) -> tuple[Tree, Tensor]:
        padded = tree_get(tree, self.path)
        return tree_get(padded["items"], self.part), padded["present"]


def _lists(space: Space, path: Path, normalize: bool) -> list[Items]:
    """The outermost lists. A graph has its nodes, and then its edges' features if there are any."""
    if isinstance(space, Padded):
        return [Items(space.item, path, normalize)]
    if isinstance(space, PaddedGraph):
        nodes, edges = Items(space.node, (*path, "nodes"), normalize), (*path, "edges")
        nodes.edges = edges
        if space.edge is None:
            return [nodes]
        return [nodes, Items(space.edge, edges, normalize, ("features",))]
    parts = children(space) if isinstance(space, Dict | Tuple) else []
    return [x for key, child in parts for x in _lists(child, (*path, key), normalize)]


@replayable
class Grid(nn.Module):
    """One image or board, as `[N, C, H, W]` with each channel standardised."""

    def __init__(self, leaf: Leaf, normalize: bool) -> None:
        super().__init__()
        self.leaf, self.normalize = leaf, normalize
        *stacked, a, b, c = leaf.shape if len(leaf.shape) > 2 else (*leaf.shape, 1)
        # Two equal neighbours are the sides. Failing that, the channels are the smaller end.
        self.channels_first = len(leaf.shape) > 2 and a != b and (b == c or a < c)
        self.layout = (prod(stacked), a, b, c)
        channels, height, width = (a, b, c) if self.channels_first else (c, a, b)
        factor = ceil(max(height, width) / LARGEST_SIDE)
        self.pool = (min(factor, height), min(factor, width))
        self.shape = (prod(stacked) * channels, height // self.pool[0], width // self.pool[1])
        self.moments = RunningMoments(self.shape[0])
        self.full_range = 255.0 if leaf.dtype == torch.uint8 and leaf.space.high.max() == 255 else 1

    def forward(self, tree: Tree) -> Tensor:
        x = self._channels_last(tree_get(tree, self.leaf.path))
        if not self.normalize:
            return (x / self.full_range).permute(0, 3, 1, 2)
        # Row by row, since kernels are slow along an axis as short as the channels.
        shift, scale = (y.repeat(self.shape[2]) for y in (self.moments.shift, self.moments.scale))
        rows = (x.flatten(2) - shift).div_(scale).clamp_(-CLIP, CLIP)
        return rows.view(x.shape).permute(0, 3, 1, 2)

    def update(self, tree: Tree, observed: Tensor, ranks: Ranks) -> None:
        rows = tree_get(tree, self.leaf.path).reshape(-1, *self.leaf.shape)
        stride = ceil(rows.numel() / GRID_SAMPLE)
        while gcd(stride, prod(observed.shape[1:])) > 1:  # or it would always meet the same slots
            stride += 1
        x = self._channels_last(rows[::stride])
        mask = observed.flatten()[::stride, None, None].expand(x.shape[:-1])
        self.moments.update(x, mask, ranks, markers=True)

    def _channels_last(self, value: Tensor) -> Tensor:
        order = (0, 3, 4, 1, 2) if self.channels_first else (0, 2, 3, 1, 4)
        x = value.reshape(-1, *self.layout).permute(order).flatten(3)
        if self.pool == (1, 1):
            return x.contiguous().float()
        # Whole rows are added up quickly, and leave less to the slow pooling across them.
        (down, across), height = self.pool, self.shape[1]
        x = x[:, : height * down].float().unflatten(1, (height, down)).mean(2)
        return functional.avg_pool2d(x.permute(0, 3, 1, 2), (1, across)).permute(0, 2, 3, 1)


def is_grid(leaf: Leaf) -> bool:
    """A Box of three or more axes, or of two that are both long. A short table is a vector."""
    if not isinstance(leaf.space, Box) or not leaf.size or leaf.within:
        return False
    return len(leaf.shape) > 2 or (len(leaf.shape) == 2 and min(leaf.shape) >= 16)


def is_flat(leaf: Leaf) -> bool:
    """Whether it is part of the vector of features. Grids and lists have encoders of their own."""
    return not is_grid(leaf) and not leaf.within


def joined(parts: list[Tensor]) -> Tensor:
    """`torch.cat` on the last axis, with no copy if only one part has any width."""
    parts = [x for x in parts if x.shape[-1]] or parts
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _is_binary(leaf: Leaf) -> bool:
    if not isinstance(leaf.space, Box):
        return True
    whole = not leaf.dtype.is_floating_point
    return bool(whole and leaf.space.low.min() >= 0 and leaf.space.high.max() <= 1)


def _is_partly_bounded(box: Box) -> bool:
    return not box.is_bounded() and bool(box.bounded_below.any() or box.bounded_above.any())


def _buckets(found: list[Leaf]) -> list[list[Leaf]]:
    """Leaves of one shape and dtype, which one `stack` can read however many they are."""
    buckets: dict[object, list[Leaf]] = {}
    for leaf in found:
        buckets.setdefault((leaf.shape, leaf.dtype), []).append(leaf)
    return list(buckets.values())


def _gather(tree: Tree, buckets: list[list[Leaf]], axes: int, dtype: torch.dtype) -> Tensor:
    parts = []
    for bucket in buckets:
        values = [tree_get(tree, leaf.path) for leaf in bucket]
        block = torch.stack(values, axes) if len(values) > 1 else values[0].unsqueeze(axes)
        parts.append(block.flatten(axes).to(dtype))
    return joined(parts)
