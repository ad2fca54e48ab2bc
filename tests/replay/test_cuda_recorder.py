"""The real recorder, on a stand-in for the streams and graphs of `torch.cuda`."""

from contextlib import contextmanager, nullcontext
from itertools import cycle
from typing import NamedTuple
from weakref import WeakSet

import pytest
import torch

from mappo.replay import cuda_recorder
from mappo.replay.cuda_recorder import CudaRecorder


class Stream(NamedTuple):
    number: int
    device_index: int = 0


class Graph:
    def replay(self):
        pass


@pytest.fixture
def graphs(monkeypatch):
    """Those that exist. As in torch, the streams come round again after 32."""
    pool, existing = cycle(map(Stream, range(32))), WeakSet()

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        graph.stream = stream
        existing.add(graph)
        yield

    stand_ins = {"Stream": lambda *_: next(pool), "CUDAGraph": Graph, "graph": capture}
    stand_ins |= {"stream": nullcontext, "device": nullcontext, "current_device": lambda: 0}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_recorder, "_captured", {})
    monkeypatch.setattr(cuda_recorder, "_no_collection", nullcontext)  # which takes a while
    return existing


def capture(recorder):
    return recorder.record(lambda: None, [])[1]


def test_no_two_graphs_that_exist_were_captured_on_one_stream(graphs):
    """Destroying either would free the cuBLAS workspace that the other replays on."""
    device = torch.device("cuda", 0)
    first, used = CudaRecorder(device), set()
    replays = {"rollout": capture(first), "update": capture(first)}
    for _ in range(40):  # a curriculum, and further trainers in the process
        del replays["rollout"]
        replays["rollout"] = capture(first)
        replays["another's"] = capture(CudaRecorder(device))
        used |= (streams := {graph.stream for graph in graphs})
        assert len(streams) == len(graphs) == 3
    assert len(used) == 4  # each keeps a workspace


def test_a_graph_is_refused_rather_than_given_anothers_stream(graphs):
    recorder = CudaRecorder(torch.device("cuda", 0))
    replays = [capture(recorder) for _ in range(32)]
    with pytest.raises(RuntimeError, match="all 32 streams hold a graph"):
        capture(recorder)
    del replays[7]
    capture(recorder)
