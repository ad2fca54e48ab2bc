"""A trained actor for more or fewer items than it was trained with."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor
from torch.nn.functional import pad

from mappo.layouts import OUTPUTS, Layouts, layout_name, number_of, recounted, runs_of, stem_of
from mappo.models.actor import Actor
from mappo.models.changes import changed_layers
from mappo.models.features import Featurizer
from mappo.models.layers import DefaultEncoder
from mappo.models.networks import OwnModels, build_policy
from mappo.models.placement import move_policy
from mappo.models.players import GroupPolicy
from mappo.models.pointer import Pointer
from mappo.padding import stacked
from mappo.spaces import children, leaves, nest
from mappo.spec import GroupSpec
from mappo.structure import RowsSpec, item_counts, output_terms, structure
from mappo.system.torch_state import borrowed_torch_stream
from mappo.trees import Path, tree_get

FIRST_LAYER, HEAD = "actor.encoder.mlp.0.weight", ("actor.head.weight", "actor.head.bias")


def resizable_rows(policy: GroupPolicy) -> list[RowsSpec]:
    """None in a model of the user's, which may count on their number."""
    actor, group = policy.actor, policy.group
    ours = type(actor) is Actor and type(actor.encoder) is DefaultEncoder
    if not ours or changed_layers(policy, policy.built_layers):
        return []
    return structure(group.observation_space, group.layouts).rows


def places_in(rows: RowsSpec, example: Any) -> tuple[Any, ...] | int | None:
    """The keys of these items in an observation or a space, or the length of what holds them."""
    try:
        holder = tree_get(example, rows.path)
        if not rows.keys:
            axes = 1 if rows.columns else 1 + len(rows.item.shape or ())
            return np.shape(holder)[0] if len(np.shape(holder)) == axes else None
        if isinstance(holder, Mapping):
            kinds = set(map(stem_of, rows.keys))
            keys = sorted((key for key in holder if stem_of(key) in kinds), key=number_of)
            return rows.keys if set(keys) == set(rows.keys) else tuple(keys)
        return len(holder)
    except (LookupError, TypeError, ValueError):  # whoever reads it says what is wrong
        return None


def resized_group(policy: GroupPolicy, example: Any, layouts: Layouts) -> GroupSpec:
    """Its group, with the items of `example` where they can be told. `layouts` are its own."""
    group = policy.group
    space, own = group.observation_space, dict(group.layouts)
    for rows in resizable_rows(policy):
        name, old = layout_name(rows.path), tree_get(group.observation_space, rows.path)
        places = places_in(rows, example)
        if rows.columns and isinstance(places, int):
            trained, given = group.layouts[name], layouts.get(name, "")
            layout = given if same_but_for_counts(trained, given) else recounted(trained, places)
            space, own[name] = _with(space, rows.path, _with_runs(old, trained, layout)), layout
        elif places:
            part = _resized(tree_get(space, rows.path), rows, places)
            space = _with(space, rows.path, part)
    before = output_terms(own.get(OUTPUTS), item_counts(group.observation_space, group.layouts))
    after = output_terms(own.get(OUTPUTS), item_counts(space, own))
    added = [new - old for (_, old), (_, new) in zip(before, after, strict=False)]
    actions = _with_more_choices(group.action_space, [size for _, size in before], added)
    return replace(group, observation_space=space, action_space=actions, layouts=own)


def resized(policy: GroupPolicy, group: GroupSpec) -> GroupPolicy | None:
    """A copy for a `resized_group`, unless a weight depends on the number of its outputs."""
    with borrowed_torch_stream():
        copy = build_policy(group, policy.config, OwnModels())
    weights = for_its_items(copy, policy.state_dict(), policy.group)
    if {k: x.shape for k, x in copy.state_dict().items()} != {k: weights[k].shape for k in weights}:
        return None
    copy.load_state_dict(weights, assign=True)
    copy.stands_alone = True
    return move_policy(copy.eval(), policy.codec.starts.device)


def for_its_items(
    policy: GroupPolicy, saved: dict[str, Tensor], old: GroupSpec
) -> dict[str, Tensor]:
    """The tensors of an actor for the group `old`, fitted to the policy's number of items.

    A new place borrows the statistics of an old one. Weights of its own start at 0, or for an
    output at the mean of the others'. The tensors stay as they are if more than counts differ.
    """
    before, now = Featurizer(old.observation_space, False, old.layouts), policy.featurizer
    kinds: list[Any] = [*zip(before.rows, now.rows, strict=False)]
    alike = [[(x.name, x.width) for x in each.rows] for each in (before, now)]
    if not kinds or alike[0] != alike[1] or len(before.others) != len(now.others):
        return saved
    saved, source = dict(saved), torch.zeros(now.width, dtype=torch.long)
    source[now.others.cpu()] = before.others
    for index, (was, rows) in enumerate(kinds):
        borrowed = torch.arange(rows.count) % was.count
        source[rows.columns.cpu()] = was.columns[borrowed]
        for name in (f"featurizer.rows.{index}.{x}" for x in ("gain", "offset")):
            saved[name] = saved[name][borrowed]
    for name, x in now.moments.state_dict(prefix="featurizer.moments.").items():
        saved[name] = saved[name][..., source[: x.shape[-1]]] if x.ndim else saved[name]

    sizes = [[x.count * x.width for x in pair] for pair in kinds if pair[0].may_differ]
    if sizes and (first := saved.get(FIRST_LAYER)) is not None and first.ndim == 2:
        *blocks, rest = first.tensor_split([*accumulate(was for was, _ in sizes)], 1)
        blocks = [
            pad(x, (0, size - x.shape[1])) for x, (_, size) in zip(blocks, sizes, strict=True)
        ]
        saved[FIRST_LAYER] = torch.cat([*blocks, rest], 1)
    if isinstance(head := getattr(policy.actor, "head", None), Pointer):
        counts, sizes_then = (
            {was.name: was.count for was, _ in kinds if was.may_differ},
            list(head.sizes),
        )
        sizes_then[::2] = [
            counts.get(k, n) for (k, _), n in zip(head.terms, head.sizes[::2], strict=True)
        ]
        for name in (x for x in HEAD if len(saved.get(x, ())) == sum(sizes_then)):
            parts = zip(saved[name].split(sizes_then), head.sizes, strict=True)
            saved[name] = torch.cat([_with_rows(x, count) for x, count in parts])
    return saved


def _with_rows(x: Tensor, count: int) -> Tensor:
    more = x.mean(0, keepdim=True).expand(max(count - len(x), 0), *x.shape[1:])
    return torch.cat([x[:count], more])


def same_but_for_counts(one: str, other: str) -> bool:
    def sizes(layout: str) -> object:
        return [(x.name, x.width, x.count > 0) for x in runs_of(layout, "")] or layout

    return sizes(one) == sizes(other)


def _resized(old: Any, rows: RowsSpec, places: tuple[Any, ...] | int) -> Space:
    if isinstance(places, int):
        if isinstance(old, Box):
            return old if places == rows.count else stacked(rows.item, places)
        whole = isinstance(old, Tuple) and len(old) == rows.count
        return Tuple([rows.item] * places) if whole and places > 1 else old
    # A gap in the numbers would make an action mean another item.
    first, numbers = number_of(rows.keys[0]), list(map(number_of, places))
    in_order = len(places) > 1 and numbers == list(range(first, first + len(places)))
    if not isinstance(old, Dict) or places == rows.keys or not in_order:
        return old
    others = [(key, x) for key, x in children(old) if key not in rows.keys]
    return Dict([*others, *((key, rows.item) for key in places)])


def _with_runs(old: Box, trained: str, layout: str) -> Box:
    runs = list(zip(runs_of(trained, ""), runs_of(layout, ""), strict=True))
    low, high = (
        np.concatenate(
            [np.resize(end[was.columns], max(now.count, 1) * now.width) for was, now in runs]
        )
        for end in (old.low, old.high)
    )
    return Box(low, high, dtype=old.dtype)  # type: ignore[arg-type]


def _with_more_choices(space: Space, sizes: list[int], added: list[int]) -> Space:
    """`added` more for each term of the outputs, in the discrete part in which that term starts."""
    starts, start, parts = np.cumsum([0, *sizes])[: len(added)], 0, []
    if not any(added):
        return space
    for leaf in leaves(space):
        counts = []
        for size in leaf.choices:
            inside = (start <= starts) & (starts < start + size)
            counts.append(size + int(np.array(added)[inside].sum()))
            start += size
        part = leaf.space
        if isinstance(part, Discrete):
            part = Discrete(counts[0], start=part.start)
        elif isinstance(part, MultiDiscrete):
            part = MultiDiscrete(np.reshape(counts, leaf.shape), leaf.space.dtype, start=part.start)
        parts.append(part)
    return _as_space(nest(space, parts))


def _as_space(tree: Any) -> Space:
    if isinstance(tree, dict):
        return Dict([(key, _as_space(x)) for key, x in tree.items()])
    return Tuple(map(_as_space, tree)) if isinstance(tree, tuple) else tree


def _with(space: Any, path: Path, part: Space) -> Space:
    if not path:
        return part
    parts = [(k, _with(x, path[1:], part) if k == path[0] else x) for k, x in children(space)]
    return Dict(parts) if isinstance(space, Dict) else Tuple(x for _, x in parts)
