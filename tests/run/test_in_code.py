"""Objects that differ are told apart, and those of one experiment's seeds are not."""

import copy
import inspect
import pickle
from argparse import Namespace
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch

import mappo
from mappo.run.in_code import describe


class Hides(mappo.Callback):
    def __init__(self, weight=1, **more):
        self.w = weight

    def hook(self, trainer, metrics):
        pass


class Logs(Hides):
    incidental = ("folder", "SEED")

    def __init__(self, folder):
        self.folder = folder


@dataclass
class Settings:
    weight: float


class Open:
    def __init__(self, **settings):
        vars(self).update(settings)


def set_later(callback, value):
    callback.scale = value
    return callback


def script(source, **variables):
    """What a script leaves in `part`."""
    file = Path(f"{uuid4().hex}.py")
    file.write_text(source)
    return typed(compile(source, file.resolve(), "exec"), **variables)


def typed(source, **variables):
    """The same where Python keeps no source, as on the standard input."""
    variables |= {"__name__": "typed", "mappo": mappo}
    exec(source, variables)
    return variables["part"]


MODE = Enum("Mode", ["a", "b"])
METHOD = """
class part(mappo.Callback):
    SCALE = {scale}
    calls = 0
    incidental = "SEED"

    def on_update(self, trainer, metrics):  # {comment}
        global total
        part.calls, total = part.calls + 1, total + 1
        log[0].append(self.SCALE * WEIGHT * args.decay * TABLE["a"] * {factor} + SEED)
"""


def method(scale=1, factor=1, weight=1, decay=1, table=1, seed=0):
    outer = {"WEIGHT": weight, "args": Namespace(decay=decay, other=seed), "SEED": seed}
    source = METHOD.format(scale=scale, factor=factor, comment=seed)
    return script(source, total=0, log=[[]], TABLE={"a": table}, **outer)()


@pytest.mark.parametrize(
    "make",
    [
        Hides,
        lambda n: Hides(n).hook,
        lambda n: Hides(np.float32(n)),
        lambda n: Hides(torch.tensor(n)),
        lambda n: Hides(profile=["easy", "hard"][n - 1]),
        lambda n: Hides(level=f"maps/{n}"),
        lambda n: Hides(map_file=Path(f"{n}.txt")),
        lambda n: Hides(layout_seed=n),
        lambda n: Hides(MODE(n)),
        lambda n: Hides((torch.tanh, torch.relu)[n - 1]),
        lambda n: Hides(Settings(n)),
        lambda n: Hides(Namespace(weight=n)),
        lambda n: Hides(torch.nn.Linear(2, n)),
        lambda n: Hides([0] * 20_000 + [n]),
        lambda n: Hides(torch.eye(200) * n),
        lambda n: Hides("long" * 20 * n),
        lambda n: Hides([{"a": {"b": {"c": {"d": {n}}}}}]),
        lambda n: Hides(lambda x: x * n),
        lambda n: partial(Hides, n),
        lambda n: [lambda: Hides(1), lambda: Hides(2)][n - 1],
        lambda n: [lambda x: x + 1, lambda x: x - 1][n - 1],
        lambda n: lambda: Hides(n),
        lambda n: lambda size=n: Hides(size),
        lambda n: script("part = lambda: Maze(size)", size=n),
        lambda n: script("part = lambda: Maze(**kwargs)", kwargs={"size": n}),
        lambda n: script("part = lambda: Maze()", Maze=(int, float)[n - 1]),
        lambda n: script("def part(): return Maze(args.size)", args=Namespace(size=n)),
        lambda n: script("def make(): return Maze(size)\npart = lambda: make()", size=n),
        lambda n: script(f"def part(): return Maze({n})"),
        lambda n: script("class part:\n def f(self): self.pay = args.pay", args=Namespace(pay=n)),
        lambda n: script("def part(): return Maze(W.sum())", W=np.ones(2) * n),
        lambda n: Hides(torch.nn.Sequential(torch.nn.Linear(2, n))),
        lambda n: partial(Hides, Open(size=n)),
        lambda n: set_later(Hides(), n),
        lambda n: typed("part = lambda: Maze(P['size'])", P={"size": n}),
        lambda n: typed(f"part = lambda: Maze({n})"),
        lambda n: typed("part = lambda: Maze(size)", size=n),
        *(lambda n, k=k: method(**{k: n}) for k in ("scale", "factor", "weight", "decay", "table")),
    ],
)
def test_whatever_differs_tells_two_objects_apart(make):
    assert describe(make(1)) == describe(make(1)) != describe(make(2))


def used(n):
    callback = method(seed=n)
    for _ in range(n):
        callback.on_update(None, {})
    return callback


@pytest.mark.parametrize(
    "make",
    [
        used,
        lambda n: Logs(f"out/{n}"),
        lambda n: partial(Logs, folder=f"out/{n}"),
        lambda n: script("def part(trainer, metrics): last.update(metrics)", last={"return": n}),
        lambda n: script("def part(trainer, metrics): rows[0] = metrics", rows=[n]),
        lambda n: typed("def part(trainer, metrics): rows.append(metrics)", rows=[n]),
    ],
)
def test_results_and_what_is_declared_incidental_do_not(make):
    assert describe(make(1)) == describe(make(2))


def test_a_description_can_be_read():
    assert describe(partial(Hides, level="maps/a")).text == "Hides(level='maps/a')"
    found = describe(script("part = lambda: Maze(size=SIZE)", SIZE=3))
    assert (found.text, found.variables["SIZE"]) == ("lambda: Maze(size=SIZE)", "3")


def test_a_callback_stays_an_ordinary_object():
    class Bare(mappo.Callback):
        pass

    with pytest.raises(TypeError, match="takes no arguments"):
        Bare(1)
    with pytest.raises(TypeError, match="positional"):
        Hides(1, 2)
    for other in (copy.deepcopy(Hides(3)), pickle.loads(pickle.dumps(Hides(3)))):
        assert (other.w, describe(other).text) == (3, "Hides(weight=3)")
    assert list(inspect.signature(Hides).parameters) == ["weight", "more"]
