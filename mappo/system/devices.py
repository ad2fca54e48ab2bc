"""Which device a run takes, and how much memory is free there."""

import psutil
import torch

from mappo.errors import UsageError


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device={name}, but torch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "devices. Use device=cpu, or install a CUDA build of torch."
        )
    return device


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:  # a container may have less than its machine
            with open(limit) as file:
                free = min(free, max(0, int(file.read()) - psutil.Process().memory_info().rss))
        except (OSError, ValueError):
            continue
    return free
