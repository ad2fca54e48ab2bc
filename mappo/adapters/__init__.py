"""Every kind of environment, brought to the batched protocol of `mappo.spec`.

`source` picks the way. A Python environment is wrapped in a game (`games/`), which speaks its API;
a `Recorder` writes one game into its row of the `Arrays`; a `Shard` steps several recorders, here
or in a `worker` of the `Pool`; and `PythonEnvs` shows the arrays as tensors.

Workers import this package, and start much faster without torch. So these names load lazily, and
nothing that a worker needs imports torch.
"""

from typing import TYPE_CHECKING, Any

from mappo.adapters.cpus import cpu_allowance
from mappo.adapters.ids import names_code

if TYPE_CHECKING:
    from mappo.adapters.source import EnvSource, open_source

__all__ = ["EnvSource", "cpu_allowance", "names_code", "open_source"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mappo.adapters import source

    return getattr(source, name)
