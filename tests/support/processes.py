"""New processes at little cost: forks of one fresh interpreter that has imported torch."""

import gc
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mappo.cli import main

PATIENCE = 300  # seconds; only a hang takes this long

_FORKS = multiprocessing.get_context("forkserver")
# Any `torch.optim` optimiser imports the compiler, which takes as long as torch itself.
_FORKS.set_forkserver_preload(
    [
        *("mappo.trainer", "mappo.cli.train", "mappo.cli.eval", "mappo_envs", "torch._dynamo"),
        *("pytest", "hypothesis", "tensorboard.backend.event_processing.event_accumulator"),
    ]
)


@dataclass(frozen=True)
class Ending:
    code: int
    out: str
    err: str


class Process:
    """Calls `function(*arguments)`, with more environment variables, for its exit code."""

    def __init__(self, function, *arguments, **variables):
        self._streams = tempfile.TemporaryDirectory()
        setting = (self._streams.name, dict(os.environ) | variables)
        self._process = _FORKS.Process(target=_call, args=(*setting, function, arguments))
        self._process.start()

    def wait(self):
        self._process.join(PATIENCE)
        code = self._process.exitcode
        self._process.kill()
        with self._streams as folder:
            out, err = (Path(folder, name).read_text("utf-8") for name in ("1", "2"))
        assert code is not None, f"it hung:\n{out}{err}"
        return Ending(code, out, err)


def command(*words, **variables):
    """`mappo train` in a process of its own."""
    return Process(main, ["train", *words], **variables).wait()


def _call(folder, variables, function, arguments):
    gc.freeze()  # a collection would copy every page that the fork shares
    os.environ.clear()
    os.environ.update(variables)
    for descriptor in (1, 2):
        os.dup2(os.open(Path(folder, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(function(*arguments))
