"""The suite's runs. Each has a process of its own, and a folder that keeps its result."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from benchmarks import commits
from benchmarks.peers import KEEP_FREED

from mappo.cli.terminal import complain
from untuned.tasks import Task

SCRIPTS = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Run:
    task: Task
    player: Literal["mappo", "random", "peer"]
    product: Path  # the copy of mappo that it imports
    seed: int = 0
    steps: int = 0
    keys: tuple[str, ...] = ()

    def folder(self, out: Path) -> Path:
        """Named after all that decides the result, so that no run is made twice."""
        task = self.task
        played = task.env, task.kwargs, task.metric, task.episodes, task.opponent
        settings = _digest(repr((played, self.steps, self.keys)).encode())
        player = self.product.name if self.player == "mappo" else self.player
        return out / task.name / f"{player}-{settings}" / f"seed-{self.seed}"


@dataclass(frozen=True)
class Result:
    score: float
    steps: int
    seconds: float  # of CPU time, for building the trainer and training


def copy_product(commit: str | None, out: Path) -> Path:
    """A commit's product, or else the working tree's, in a folder named after its content.

    Runs import this copy, so the working tree may be edited while they go on.
    """
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        copy = Path(scratch, "product")
        copy.mkdir()
        if commit:
            commits.unpack(commit, copy)
        else:
            for part in commits.PRODUCT:
                bytecode = shutil.ignore_patterns("__pycache__")
                shutil.copytree(commits.ROOT / part, copy / part, ignore=bytecode)
        files = sorted(file for file in copy.rglob("*") if file.is_file())
        content = [(file.relative_to(copy).as_posix(), file.read_bytes()) for file in files]
        product = out / _digest(repr(content).encode())
        if not product.exists():
            copy.rename(product)
    return product


def complete(runs: Iterable[Run], out: Path, jobs: int) -> None:
    """Make the runs that have no result yet. One that fails does not stop the others."""
    missing = {run.folder(out): run for run in runs if not result_of(run, out)}
    paths = {x: commits.import_path(x) for x in {run.product for run in missing.values()}}
    pool = ThreadPoolExecutor(jobs)
    try:
        started = {
            pool.submit(_make, run, folder, paths[run.product]): run
            for folder, run in missing.items()
        }
        for count, done in enumerate(as_completed(started), 1):
            done.result()
            run = started[done]
            result, log = result_of(run, out), run.folder(out) / "log.txt"
            outcome = (
                f"{result.score:.4g} in {result.seconds:.1f} s" if result else f"failed, {log}"
            )
            name = f"{run.task.name}, {run.player}, seed {run.seed}"
            complain(f"{count} of {len(missing)}: {name}: {outcome}")
    finally:
        pool.shutdown(cancel_futures=True)


def result_of(run: Run, out: Path) -> Result | None:
    file = run.folder(out) / "result.json"
    return Result(**json.loads(file.read_text())) if file.exists() else None


def _make(run: Run, folder: Path, import_path: str) -> None:
    """An interrupted run starts again, so that its seconds are those of a whole run."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "order.json").write_text(json.dumps(asdict(run), default=str, indent=2) + "\n")
    path = filter(None, [import_path, str(SCRIPTS), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    command = [*KEEP_FREED, sys.executable, "-P", "-m", "untuned.measure", str(folder)]
    with (folder / "log.txt").open("w") as log:
        subprocess.run(command, env=variables, stdout=log, stderr=log)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
