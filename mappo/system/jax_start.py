"""What JAX is told as it starts. It reads these variables once, so they have to come before it.

Any file of the user's may start it, since importing JaxMARL does. A variable that is set stands.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from mappo.system.cpus import cpu_allowance, local_ranks

_NO_RESERVE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # or it takes three quarters of a GPU
_owns_process = False


def claim_process() -> None:
    """For the command line, where no other use of JAX can follow."""
    global _owns_process
    _owns_process = True
    os.environ.update(_missing(_NO_RESERVE))


def jax_threads() -> int:
    """By itself it would take one for each core of the machine."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(threads) if threads.isdecimal() else cpu_allowance() // local_ranks())


@contextmanager
def jax_settings(on_cpu: bool = False) -> Iterator[None]:
    """For a block in which JAX may start."""
    wanted = _NO_RESERVE | {"PJRT_NPROC": str(jax_threads())}
    if on_cpu and _owns_process:  # JAX then stays off the GPUs for good
        wanted["JAX_PLATFORMS"] = "cpu"
    os.environ.update(added := _missing(wanted))
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _missing(wanted: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in wanted.items() if name not in os.environ}
