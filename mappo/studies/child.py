"""The process in which one run of a sweep is trained and scored, on this machine or on a node."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from mappo.studies.manifest import LOG
from mappo.studies.output import writing_to
from mappo.studies.scores import Scoring
from mappo.system.imports import child_import_path

POLL_SECONDS = 0.2
SAVING_SECONDS = 60.0  # for a child that is told to stop


@dataclass(frozen=True)
class Order:
    """What `mappo/cli/sweep_job.py` is told to do."""

    folder: str
    config: str  # as YAML
    keys: dict[str, int | str]  # which fit the run to its part of the machine
    scoring: Scoring | None
    scoring_sources: dict[str, str]


class Child:
    """It saves and stops when its input closes, so also if we are killed."""

    def __init__(self, order: Order, variables: dict[str, str]) -> None:
        self._log = Path(order.folder, LOG)
        with writing_to(self._log):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            log = self._log.open("ab")
        with log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mappo.cli.sweep_job"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | child_import_path() | variables,
                start_new_session=True,  # Ctrl-C reaches us alone, so a child is told only once
            )
        assert self.process.stdin
        self._input = self.process.stdin
        with suppress(BrokenPipeError):  # its exit code will tell
            self._input.write(json.dumps(asdict(order)).encode() + b"\n")
            self._input.flush()

    def ask_to_stop(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, seconds))

    def end(self) -> None:
        """Kill it with its workers, unless it has ended."""
        self.ask_to_stop()
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def problem(self) -> str | None:
        """Why it failed, once it has ended."""
        if not (code := self.process.returncode):
            return None
        if code < 0:
            return f"it was killed by signal {-code}"
        if code > 128:
            return f"it was stopped by signal {code - 128}"
        return last_words(self._log) or f"it ended with code {code}"


def last_words(log: Path) -> str | None:
    """Our own message if the log ends in one, and otherwise the end of the traceback."""
    with suppress(OSError, IndexError):
        lines = log.read_text("utf-8", "replace").strip().splitlines()
        lines = [x for x in lines if not x.startswith("srun: ")] or lines  # it adds the exit code
        ours = [line for line in lines[-3:] if line.startswith("error: ")]
        return (ours or lines)[-1].removeprefix("error: ")[:300]
    return None
