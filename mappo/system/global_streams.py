"""The random streams of the whole process, from which a user's code may draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from mappo.system.torch_state import GLOBAL_STREAMS


class OwnStreams:
    """Stands in for the streams of `random`, `numpy.random` and torch's CPU while it is in use."""

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, ...] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with GLOBAL_STREAMS:
            callers, bits = _current(), mtrand.get_bit_generator()
            mtrand.set_bit_generator(_MERSENNE)  # the caller may have chosen another kind
            _install(self._states)
            try:
                yield
            finally:
                self._states = _current()
                mtrand.set_bit_generator(bits)
                _install(callers)


@contextmanager
def seeded_streams(seed: int, device: torch.device) -> Iterator[None]:
    """In the block, all global streams start from `seed`. Afterwards they are as they were.

    The lock is held only to exchange them, so that trainers in other threads need not wait.
    """
    gpus = [device] if device.type == "cuda" else []
    with GLOBAL_STREAMS:
        callers, on_gpus = _current(), [torch.cuda.get_rng_state(gpu) for gpu in gpus]
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
    try:
        yield
    finally:
        with GLOBAL_STREAMS:
            _install(callers)
            for gpu, state in zip(gpus, on_gpus, strict=True):
                torch.cuda.set_rng_state(state, gpu)


_MERSENNE = np.random.MT19937()


def _current() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def _install(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
