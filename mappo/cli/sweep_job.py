"""One run of a sweep, in a process of its own: `mappo train`, and then `mappo eval`.

It reads its order as one line of JSON from the sweep, and stops when the sweep closes that pipe.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import TypeAdapter

from mappo.cli import main, process
from mappo.cli.terminal import complain
from mappo.config import Config
from mappo.config.flat import differences
from mappo.config.roles import Role
from mappo.errors import MappoError, UsageError
from mappo.run.atomic import write_atomically, writing
from mappo.run.record import CONFIG, RunRecord
from mappo.studies.child import SAVING_SECONDS, Order
from mappo.studies.scores import SCORE, Scoring, read_score, score_document
from mappo.system.signals import stop_main_thread


def run() -> int:
    order = TypeAdapter(Order).validate_python(json.loads(sys.stdin.readline()))
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # an environment that reads must not wait on it
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_stop_with, args=(pipe,), daemon=True).start()
    process.spin_briefly()
    process.import_for_good("mappo.trainer")

    try:
        return _carry_out(order)
    except MappoError as error:
        complain(f"error: {error}")
        return 1


def _carry_out(order: Order) -> int:
    from mappo.studies.jobs import is_trained

    folder = Path(order.folder).absolute()
    with ExitStack() as stack:
        with writing(Path("a temporary file")):
            file = Path(stack.enter_context(TemporaryDirectory()), "config.yaml")
            file.write_text(order.config, "utf-8")
        config = Config.load(file)
        code = 0 if is_trained(folder, config) else _train(folder, file, config, order.keys)
    if code or not order.scoring:
        return code
    return _score(folder, config, order.scoring, order.scoring_sources)


def _train(folder: Path, file: Path, config: Config, keys: dict[str, Any]) -> int:
    words = [f"{key}={value}" for key, value in keys.items()]
    if (folder / CONFIG).exists():
        return main(["train", "--resume", str(folder), *words, *_trust(folder, config)])
    return main(["train", str(file), *words, f"run_dir={folder}"])


def _score(folder: Path, config: Config, scoring: Scoring, sources: dict[str, str]) -> int:
    from mappo.run import checkpoints

    steps = checkpoints.saved_steps(folder)
    if (old := read_score(folder, steps)) and old.sources != sources:
        with writing(folder / SCORE):  # it must not outlast a scoring that fails
            (folder / SCORE).unlink()
    words = ["--json", f"--episodes={scoring.episodes}", f"--seed={config.seed}"]
    words += _trust(folder, config)
    if scoring.sample is not None:
        words.append("--sample" if scoring.sample else "--greedy")
    with redirect_stdout(StringIO()) as output:
        code = main(["eval", str(folder), *words, *scoring.overrides])
    if not code:
        evaluation = json.loads(output.getvalue())
        write_atomically(folder / SCORE, score_document(evaluation, scoring, sources, steps))
    return code


def _trust(folder: Path, config: Config) -> list[str]:
    """The sweep's `--trust` passes to a run that names the code that the user has just named."""
    with suppress(UsageError):  # the command that follows says what is wrong
        if config.trust and not differences(RunRecord.read(folder).written, config, Role.CODE):
            return ["--trust"]
    return []


def _stop_with(pipe: int) -> None:
    os.read(pipe, 1)  # returns when the sweep asks, or has died
    # SLURM may have told the run already, and a SIGTERM after that would cut its saving short.
    stop_main_thread(signal.SIGHUP)
    time.sleep(SAVING_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(run())
