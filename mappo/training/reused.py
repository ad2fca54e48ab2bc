"""Noticing a callback or a module that brings what it learned in one run into a new one."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from mappo.errors import MappoWarning
from mappo.run.plain_state import PlainState
from mappo.training.callback_parameters import own_weights

_AT_LAST_START: dict[int, dict[str, int]] = {}  # checksums, by the id of a callback that lives


@contextmanager
def noticing_reuse(given: Mapping[str, Any], new_run: bool) -> Iterator[None]:
    """Around `on_start`, in which a callback may still clear what an earlier run has left in it."""
    used = {name: x for name, x in given.items() if new_run and id(x) in _AT_LAST_START}
    before = {name: _checksums(name, x) for name, x in used.items()}
    yield
    for name, callback in given.items():
        now, earlier = _checksums(name, callback), _AT_LAST_START.get(id(callback), {})
        if left := [
            k for k, x in before.get(name, {}).items() if now.get(k) == x != earlier.get(k)
        ]:
            message = (
                f"{left[0]} is as an earlier run left it, so this run is not independent of that "
                "one. Make a new one for each run, or reset it in on_start."
            )
            warnings.warn(message, MappoWarning, stacklevel=2)
        with suppress(TypeError):  # not every object can be referred to weakly
            if id(callback) not in _AT_LAST_START:
                weakref.finalize(callback, _AT_LAST_START.pop, id(callback))
            _AT_LAST_START[id(callback)] = now


def _checksums(name: str, callback: Any) -> dict[str, int]:
    parts, found = {} if isinstance(callback, nn.Module) else own_weights(name, callback), {}
    with suppress(Exception):  # it may have no state, or none before `on_start`
        state = callback.state_dict()
        parts |= {f"The state {key!r} of {name}": x for key, x in state.items()}
    for key, part in parts.items():
        with suppress(Exception):  # the first checkpoint names what cannot be stored
            found[key] = PlainState.copy_of(part, key).checksum()
    return found
