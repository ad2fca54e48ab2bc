"""Capturing a function's kernels as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar
from weakref import ref

import torch

T = TypeVar("T")
POOL = 32  # streams of a GPU, which `torch.cuda.Stream` hands out in turn

# Each stream that this process has captured on, with its last graph.
_captured: dict["torch.cuda.Stream", "ref[torch.cuda.CUDAGraph]"] = {}


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def warm_up(self, function: Callable[[], T]) -> tuple[T, str | None]:
        """A real call, on a side stream as capture wants, in which libraries set themselves up.

        Also returns where it waited for the device, if it did. A capture would break there, and a
        broken capture can leave random streams unusable.
        """
        torch.cuda.synchronize(self._device)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize(self._device)
        waits = [w for w in caught if "called a synchronizing" in str(w.message)]
        return (
            result,
            f"{waits[0].filename}:{waits[0].lineno} waits for the GPU." if waits else None,
        )

    def record(
        self, function: Callable[[], T], generators: Sequence[torch.Generator]
    ) -> tuple[T, Callable[[], None]]:
        """Run the function's Python but none of its kernels. Returns its outputs and the replay."""
        with torch.cuda.device(self._device), _no_collection():
            stream, graph = _stream_without_graph(), _graph(generators)
            _captured[stream] = ref(graph)
            with torch.cuda.stream(stream):  # the outer one is put back even if the capture breaks
                try:
                    # Other threads, such as one that saves a checkpoint, may go on using the GPU.
                    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                        return function(), graph.replay
                except RuntimeError:
                    self._end_capture_mode(generators, stream)
                    raise

    def _end_capture_mode(
        self, generators: Sequence[torch.Generator], stream: "torch.cuda.Stream"
    ) -> None:
        """After a broken capture, random streams refuse to draw until one has ended well."""
        graph, x = _graph(generators), torch.empty(1, device=self._device)
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            x.zero_()
            graph.capture_end()


def _stream_without_graph() -> "torch.cuda.Stream":
    """A stream of the current GPU on which no graph that still exists was captured.

    Graphs of one stream share cuBLAS's workspace, which torch frees with the first of them to go.
    A stream is used again where it can be, since older versions keep a workspace for each.
    """
    here = (x for x in _captured if x.device_index == torch.cuda.current_device())
    for stream in chain(here, (torch.cuda.Stream() for _ in range(POOL))):
        if stream not in _captured or _captured[stream]() is None:
            return stream
    raise RuntimeError(f"all {POOL} streams hold a graph. Delete the trainers that are done.")


def _graph(generators: Sequence[torch.Generator]) -> "torch.cuda.CUDAGraph":
    graph = torch.cuda.CUDAGraph()
    if hasattr(graph, "register_generator_state"):  # a torch without it finds them itself
        for generator in generators:
            graph.register_generator_state(generator)
    return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph during a capture would break the capture."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
