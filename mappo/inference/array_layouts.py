"""The layout of every array of a run: as it was trained, set, declared, or else assumed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from mappo.config import Config
from mappo.config.keys import for_group, own_keys
from mappo.errors import UsageError, listing
from mappo.layouts import ALL, Layout, Layouts, RunLayouts, arrays, assumed_layout, layout_by_shape
from mappo.spaces import Leaf
from mappo.spec import EnvSpec
from mappo.system.imports import nearest

STATE = ""  # in the place of a group's name
ASSUMED = "assumed"


@dataclass(frozen=True)
class ArrayReading:
    owner: str  # a group, or `STATE`
    name: str  # among its owner's arrays
    leaf: Leaf
    layout: Layout
    why: str

    @property
    def path(self) -> str:
        """As in `model.layout.PATH`."""
        return _path(self.owner, self.name)


def array_readings(spec: EnvSpec, config: Config, trained: RunLayouts | None) -> list[ArrayReading]:
    """`trained` is what a resumed run's checkpoint holds."""
    return list(_readings(spec, config, trained))


def check_layout_keys(config: Config, readings: Sequence[ArrayReading]) -> None:
    _check_paths("model.layout", config.model.layout, readings)
    for name in config.per_group:
        own = [x for x in readings if x.owner == name]
        keys = own_keys(config, name, "model").get("layout", {})
        _check_paths(f"per_group.{name}.model.layout", keys, own)


def with_layouts(spec: EnvSpec, readings: Sequence[ArrayReading]) -> EnvSpec:
    """The spec, in which every array's layout is then stated."""

    def of(owner: str) -> Layouts:
        return {x.name: x.layout for x in readings if x.owner == owner}

    groups = {name: replace(group, layouts=of(name)) for name, group in spec.groups.items()}
    return replace(spec, groups=groups, state_layouts=of(STATE))


def layouts_of(spec: EnvSpec) -> RunLayouts:
    return {name: x.layouts for name, x in spec.groups.items()} | {STATE: spec.state_layouts}


def _readings(spec: EnvSpec, config: Config, trained: RunLayouts | None) -> Iterator[ArrayReading]:
    spaces = {name: group.observation_space for name, group in spec.groups.items()}
    for owner, declared in layouts_of(spec).items():
        keys = for_group(config, owner).model.layout
        for name, leaf in arrays(spaces.get(owner, spec.state_space)):
            if trained is not None:
                layout = trained.get(owner, {}).get(name) or layout_by_shape(leaf.shape)
                why = "as trained"
            elif given := keys.get(_path(owner, name)) or keys.get(ALL):
                layout, why = given, "as set"
            elif given := declared.get(name) or declared.get(ALL):
                layout, why = given, "as declared"
            else:
                layout, why = assumed_layout(leaf), ASSUMED
            if layout not in get_args(Layout):
                raise UsageError(
                    f"The layout of {_path(owner, name)!r} is {layout!r:.40}, {why}. A layout is "
                    f"one of {listing(get_args(Layout))}."
                )
            yield ArrayReading(owner, name, leaf, layout, why)


def _path(owner: str, name: str) -> str:
    if owner != STATE:
        return name
    return "state" if name == ALL else f"state.{name}"


def _check_paths(key: str, given: Layouts, readings: Sequence[ArrayReading]) -> None:
    known = sorted({ALL, *(x.path for x in readings)})
    for path in given.keys() - known:
        hint = nearest(path, known) or f" Its paths are {listing(known, 20)}."
        raise UsageError(
            f"{key}.{path} names no Box of two or more axes in this environment.{hint}"
        )
