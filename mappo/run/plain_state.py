"""A part of a run's state as JSON and tensors. Nothing is pickled, so reading it runs no code."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from mappo.errors import UsageError

_SCALARS = (type(None), bool, int, float, str)
_FACTORIES = (int, float, bool, list, dict, set)  # of a defaultdict


@dataclass(frozen=True)
class PlainState:
    """Scalars and lists stand for themselves in `tree`. All else is `{kind: contents}`."""

    tree: Any
    tensors: tuple[Tensor, ...]

    @classmethod
    def copy_of(cls, value: Any, name: str) -> "PlainState":
        tensors: list[Tensor] = []
        try:
            return cls(_encoded(value, name, tensors), tuple(tensors))
        except RecursionError:
            raise UsageError(f"{name} contains itself, which a checkpoint cannot hold.") from None

    def plain(self) -> "PlainState":
        return self

    def checksum(self) -> int:
        checksum = crc32(json.dumps(self.tree).encode())
        for x in self.tensors:
            checksum = crc32(x.cpu().flatten().view(torch.uint8).numpy().data, checksum)
        return checksum

    def on_cpu(self) -> "PlainState":
        return PlainState(self.tree, tuple(x.cpu() for x in self.tensors))

    def equals(self, other: "PlainState | None") -> bool:
        if other is None or json.dumps(self.tree) != json.dumps(other.tree):
            return False
        pairs = zip(self.tensors, other.tensors, strict=True)
        return all(a.dtype == b.dtype and a.cpu().equal(b.cpu()) for a, b in pairs)

    def value(self, device: torch.device) -> Any:
        """A new copy of the state. What was on a GPU goes to `device`."""
        return _decoded(self.tree, self.tensors, device)


@dataclass(frozen=True)
class LazyState:
    """A state that may hold any object. Only a file needs it `plain`, and gets what it can hold."""

    live: Any
    plain: Callable[[], PlainState]

    def value(self, device: torch.device) -> Any:
        return self.live


State = PlainState | LazyState


def _encoded(x: Any, path: str, tensors: list[Tensor]) -> Any:
    if type(x) in _SCALARS:
        return x
    if isinstance(x, list | tuple | set | deque):
        items = [_encoded(item, f"{path}[{i}]", tensors) for i, item in enumerate(x)]
        if isinstance(x, set | deque):
            return {"set": items} if isinstance(x, set) else {"deque": [items, x.maxlen]}
        return items if isinstance(x, list) else {"tuple": items}
    if isinstance(x, dict):
        pairs = [(f"{path}[{key!r}]", (key, item)) for key, item in x.items()]
        found = {"dict": [[_encoded(y, at, tensors) for y in pair] for at, pair in pairs]}
        if isinstance(x, defaultdict) and x.default_factory in _FACTORIES:
            return {"defaultdict": [found, x.default_factory.__name__]}
        return {"Counter": found} if isinstance(x, Counter) else found
    if isinstance(x, Tensor) and x.layout == torch.strided and not (x.is_complex() or x.is_meta):
        tensors.append(x.detach().clone(memory_format=torch.contiguous_format))
        return {"tensor": [len(tensors) - 1, x.device.type]}
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufU":
        tensors.append(torch.from_numpy(np.frombuffer(x.tobytes(), np.uint8).copy()))
        return {"array": [len(tensors) - 1, x.dtype.str, x.shape, isinstance(x, np.generic)]}
    raise UsageError(
        f"{path} is a {type(x).__name__}, which a checkpoint cannot hold. Use tensors, NumPy "
        "arrays, numbers, text and None, in dicts, lists, tuples and sets. Of a module, an "
        "optimiser or a generator, give its own state."
    )


def _decoded(tree: Any, tensors: tuple[Tensor, ...], device: torch.device) -> Any:
    match tree:
        case list():
            return [_decoded(item, tensors, device) for item in tree]
        case {"tuple": items}:
            return tuple(_decoded(items, tensors, device))
        case {"dict": pairs}:
            return dict(_decoded(pairs, tensors, device))
        case {"set": items}:
            return set(_decoded(items, tensors, device))
        case {"deque": [items, most]}:
            return deque(_decoded(items, tensors, device), most)
        case {"Counter": counts}:
            return Counter(_decoded(counts, tensors, device))
        case {"defaultdict": [entries, name]}:
            factory = next(x for x in _FACTORIES if x.__name__ == name)
            return defaultdict(factory, _decoded(entries, tensors, device))
        case {"tensor": [index, kind]}:
            return tensors[index].to("cpu" if kind == "cpu" else device, copy=True)
        case {"array": [index, dtype, shape, scalar]}:
            array = np.frombuffer(tensors[index].numpy(), dtype).reshape(shape).copy()
            return array[()] if scalar else array
    return tree
