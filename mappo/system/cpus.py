"""How many CPUs this process may really use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_allowance() -> int:
    """The CPUs in this process's affinity, or fewer if a container's quota says so."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, round(min([cpus or 1, *quotas])))


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[float]:
    """The quota, in CPUs, of each cgroup that holds this process, in cgroup v1 or v2."""
    for line in _words(membership):
        _, _, rest = line.partition(":")
        controllers, _, name = rest.partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            v1 = mount / "cpu" / level
            words = _words(mount / level / "cpu.max") or (
                _words(v1 / "cpu.cfs_quota_us") + _words(v1 / "cpu.cfs_period_us")
            )
            if len(words) == 2 and words[0].isdigit():  # no quota reads "max" or "-1"
                yield int(words[0]) / int(words[1])


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def keep_apart(pids: list[int]) -> None:
    """Give each process its own share of our CPUs.

    Workers are all woken by one process, so Linux may queue them on its core.
    """
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    for index, pid in enumerate(pids if len(pids) <= len(cpus) else ()):
        with suppress(OSError):  # it may have ended already, which is reported elsewhere
            os.sched_setaffinity(pid, cpus[index :: len(pids)])
