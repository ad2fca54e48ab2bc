"""Which device a run takes, and how much memory it may use there."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

from mappo.errors import MappoWarning, UsageError
from mappo.system.cgroups import memory_left
from mappo.system.cpus import local_ranks


@dataclass(frozen=True)
class DeviceMemory:
    free: int  # bytes
    total: int


def has_float64(device: str | torch.device) -> bool:
    return torch.device(device).type != "mps"


def device_memory(device: torch.device) -> DeviceMemory:
    """Each rank has a GPU of its own, but the ranks of one machine share the host's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier run of this process has freed is not taken
        return DeviceMemory(*torch.cuda.mem_get_info(device))
    host = psutil.virtual_memory()
    process = psutil.Process()
    used = process.memory_info()
    free = min([host.available, *memory_left(used.rss)]) // local_ranks()
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free = min(free, cap - used.vms)  # as `ulimit -v` sets it
    return DeviceMemory(free, host.total // local_ranks())


def kernel_problem(device: torch.device) -> str | None:
    """Why a tiny kernel fails there, if it does.

    Torch also counts a GPU that its wheel has no kernels for, or whose driver is too old.
    """
    try:
        torch.ones(1, device=device).add(1).item()  # reading it back waits for a late error
    except Exception as error:  # torch raises several unrelated kinds as it starts CUDA
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


def resolve_device(
    name: str, find_problem: Callable[[torch.device], str | None] = kernel_problem
) -> torch.device:
    """A GPU is only returned once it has run a kernel."""
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device={name}, but torch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "devices. Use device=cpu, or install a CUDA build of torch."
        )
    if (problem := find_problem(device)) is None:
        return device
    cause = f"torch {torch.__version__} cannot run a kernel on the GPU ({problem})"
    cure = "Check that the GPU is free, and that this build of torch supports it and its driver"
    if name != "auto":
        raise UsageError(f"device={name}, but {cause}. {cure}, or use device=cpu.")
    warnings.warn(f"device=auto takes the CPU, as {cause}. {cure}.", MappoWarning, stacklevel=2)
    return torch.device("cpu")
