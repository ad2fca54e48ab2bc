"""What the machine's GPUs have to offer a sweep.

Other processes find that out, since a process keeps GPU memory from its first kernel until it ends.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch

from mappo.system.devices import DeviceMemory, device_memory, kernel_problem
from mappo.system.imports import child_import_path


@dataclass(frozen=True)
class GPU:
    memory: DeviceMemory
    problem: str | None = None  # why it cannot be used
    exclusive: bool = False  # it admits one process at a time, as on many clusters


@cache
def survey() -> tuple[GPU, ...]:
    """Every GPU that torch sees, by its index."""
    if not (count := torch.cuda.device_count()):
        return ()
    with _visitor(count) as alone, _visitor(count) as beside:
        return tuple(
            replace(first, exclusive=second.problem is not None)
            for first, second in zip(alone, beside, strict=True)
        )


def usable(name: str) -> list[GPU]:
    """The GPUs on which a run with `device=name` may land."""
    index = name.partition(":")[2]
    named = [survey()[int(index)]] if index else survey()
    return [gpu for gpu in named if gpu.problem is None]


def surveyed_problem(device: torch.device) -> str | None:
    """Stands in for `kernel_problem`. A plain `cuda` needs only one GPU that works."""
    return None if usable(str(device)) else survey()[device.index or 0].problem


@contextmanager
def _visitor(count: int) -> Iterator[list[GPU]]:
    """What a new process finds. It stays on the GPUs until the block ends."""
    command = [sys.executable, "-P", "-W", "ignore", "-m", __name__, str(count)]
    pipe, variables = subprocess.PIPE, os.environ | child_import_path()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process:
        assert process.stdout
        crashed = json.dumps([[0, 0, "the process that tried it crashed"]] * count)
        found = json.loads(next((x for x in process.stdout if x.startswith("[[")), crashed))
        yield [GPU(DeviceMemory(free, total), problem) for free, total, problem in found]


def _visit(index: int) -> tuple[int, int, str | None]:
    device = torch.device("cuda", index)
    if problem := kernel_problem(device):
        return 0, 0, problem
    memory = device_memory(device)
    return memory.free, memory.total, None


if __name__ == "__main__":
    visits = [_visit(index) for index in range(int(sys.argv[1]))]
    print(f"\n{json.dumps(visits)}", flush=True)  # on a line of its own, whatever a library printed
    sys.stdin.read()
