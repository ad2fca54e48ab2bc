"""How many kernels one update launches as written, and how often it waits for their results.

It counts torch's operations that do work, which on a GPU take one launch each or little more. So
a CPU gives nearly the same count.
"""

import tempfile
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mappo import Config, Trainer

_NO_WORK = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh", "is_same_size")
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Launches(TorchDispatchMode):
    """Counts while it is on. `tolist` and `numpy` pass it by on a CPU."""

    launches = waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # in which torch leaves calls such as `reshape` whole
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        name = func.overloadpacket.__name__
        by_position = name == "index" and all(x is None or x.dtype == torch.long for x in args[1])
        self.waits += bool(_WAITS.intersection(func.tags)) and not by_position
        if not (func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(_NO_WORK)):
            self.launches += 2 if name == "baddbmm" else 1  # which first copies its addend
        return func(*args, **kwargs or {})


def count(config: Config) -> Launches:
    """The launches of the trainer's second update, with nothing replayed or compiled."""
    plain = {"cpu_tapes": False, "cuda_graphs": False, "compile": False, "threads": 1}
    counted = Launches()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as counting:

        def around_second_update(trainer: Trainer, metrics: dict[str, float]) -> None:
            if trainer.counters.updates == 1:
                counting.enter_context(counted)
            else:
                counting.close()
                trainer.stop()

        config = config.replace(plain, {"run_dir": folder})
        Trainer(config, callbacks=[around_second_update]).train(progress=False)
    return counted
