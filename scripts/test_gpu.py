"""Check mappo on this machine's GPU, and write one report. It takes under eight minutes.

The tests, three training runs and the compiler go first, side by side. Then the workloads are
timed, one at a time. Each part is a process of its own, so one that fails or hangs stops no other.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import psutil
import torch

from mappo.cli.terminal import complain, say
from mappo.errors import UsageError
from mappo.system.cpus import cpu_allowance
from mappo.system.devices import resolve_device

ROOT = Path(__file__).resolve().parent.parent
FIRST_SECONDS, ALL_SECONDS, TIMING_SECONDS = 240, 460, 75
FELL_BACK = "without a CUDA graph|torch.compile failed"
TARGETS = {"GPU graphs": "20,000,000 steps/s", "MLP graphs over eager": "5 times"}
WORKLOADS = ("MLP", "GPU", "GRU")
MODES = {
    "eager": ["cuda_graphs=false"],
    "graphs": ["cuda_graphs=true"],
    "compiled": ["cuda_graphs=true", "compile=true"],
}
# By preset, the return that it must reach. Random play scores -26 on spread, which the preset
# brings to -8.8, and a game of SMAX pays 2 for a win and less than 1 otherwise.
LEAST_RETURN = {"spread": -10.0, "spread-gpu": -10.0, "smax": 1.8}
SMALL_SPREAD = ["-21", "rollout.envs=128", "steps=128_000"]  # which reaches -17.5
SMALL_TRAINING = {
    "spread": SMALL_SPREAD,
    "spread-gpu": SMALL_SPREAD,
    "smax": ["0.3", "rollout.envs=64", "steps=16_384"],
}
SMALL_WORKLOAD = ["rollout.envs=8", "rollout.length=2", "ppo.epochs=1", "ppo.minibatches=1"]
SMALL_WORKLOAD += ["threads=1", "cpu_tapes=false"]
SMALL_PAIRS = [("MLP", "compiled"), ("GRU", "eager"), ("GPU", "graphs")]  # each of them once


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    output: str
    problem: str | None

    @property
    def figures(self) -> dict[str, Any]:
        lines = [line for line in self.output.splitlines() if line.startswith('{"')]
        return json.loads(lines[-1]) if lines else {}


def run(name: str, words: list[str], deadline: float, longest: float = ALL_SECONDS) -> Result:
    began, problem = monotonic(), None
    if began >= deadline:
        return Result(name, 0, "", "no time was left for it")
    paths = [str(ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen([sys.executable, *words], cwd=ROOT, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=min(longest, deadline - began))[0]
        except subprocess.TimeoutExpired:
            started = psutil.Process(process.pid)
            for child in [*started.children(recursive=True), started]:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            output, problem = process.communicate()[0], "it ran out of time"
    problem = problem or (f"exit status {process.returncode}" if process.returncode else None)
    if not problem and name != "tests" and re.search(FELL_BACK, output):
        problem = "a part ran as written"
    complain(f"{name}: {problem or 'passed'}")
    return Result(name, monotonic() - began, output, problem)


def tests(device: str) -> list[str]:
    """Only the files with CUDA tests are collected, as the others need more packages."""
    files = [x for x in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in x.read_text()]
    words = ["-m", "pytest", "-v", "-rfEs", "--tb=short", "--show-capture=no", "-m", "cuda"]
    if device == "cpu":
        return [*words, "--cpu-for-cuda", "tests/gpu"]
    workers = f"--numprocesses={min(4, max(1, cpu_allowance() // 2))}"
    return [*words, workers, "--continue-on-collection-errors", *map(str, files)]


def training(preset: str, device: str) -> list[str]:
    small = [*SMALL_TRAINING[preset], "threads=1"]
    words = small if device == "cpu" else [str(LEAST_RETURN[preset])]
    return ["-m", "benchmarks.learn", preset, *words, f"device={device}"]


def workload(name: str, mode: str, device: str) -> list[str]:
    seconds, small = ("0", SMALL_WORKLOAD) if device == "cpu" else ("2", [])
    return ["-m", "benchmarks.measure", name, device, seconds, "", *MODES[mode], *small]


def check(device: str) -> Iterator[Result]:
    began, small = monotonic(), device == "cpu"
    first = {"tests": tests(device)}
    first |= {f"train {preset}": training(preset, device) for preset in LEAST_RETURN}
    if not small:  # torch keeps what it compiles, so the timed runs then start quickly
        first |= {f"compile {name}": workload(name, "compiled", device) for name in WORKLOADS}
    with ThreadPoolExecutor(max(1, cpu_allowance() // (1 if small else 2))) as pool:
        yield from pool.map(partial(run, deadline=began + FIRST_SECONDS), first, first.values())
    pairs = SMALL_PAIRS if small else [(x, mode) for mode in MODES for x in WORKLOADS]
    timed = {f"{x} {mode}": workload(x, mode, device) for x, mode in pairs}
    longest = ALL_SECONDS if small else TIMING_SECONDS
    with ThreadPoolExecutor(cpu_allowance() if small else 1) as pool:
        each = partial(run, deadline=began + ALL_SECONDS, longest=longest)
        yield from pool.map(each, timed, timed.values())


def report(results: list[Result], device: str) -> str:
    failed = [x for x in results if x.problem]
    machine = "The CPU, at sizes too small to time" if device == "cpu" else _card()
    lines = [
        f"# {len(results) - len(failed)} of {len(results)} GPU checks passed\n",
        f"{machine}, with torch {torch.__version__}, Python {platform.python_version()} and "
        f"{cpu_allowance()} cores.\n",
        "| Check | Result | Seconds | Found |\n|---|---|---|---|",
        *(
            f"| {x.name} | {x.problem or 'passed'} | {x.seconds:.0f} | {_found(x)} |"
            for x in results
        ),
    ]
    speed = {x.name: x.figures.get("steps_per_second") for x in results}
    for name in WORKLOADS:
        for mode, base in (("graphs", "eager"), ("compiled", "graphs")):
            if (
                device != "cpu"
                and (a := speed.get(f"{name} {mode}"))
                and (b := speed.get(f"{name} {base}"))
            ):
                lines.append(f"| {name} {mode} over {base} | | | {a / b:.2f} times |")
    lines += [f"\nThe aim for {name} on an H100 is {aim}." for name, aim in TARGETS.items()]
    lines += [f"\n## {x.name}\n\n````\n{x.output[-20_000:].strip()}\n````" for x in failed]
    return "\n".join(lines) + "\n"


def _found(result: Result) -> str:
    if result.name == "tests":
        return "" if result.problem else result.output.strip().rpartition("\n")[2].strip("= ")
    forms = {
        "return": "return {:.2f}",
        "steps_per_second": "{:,.0f} steps/s",
        "launches": "{:,} launches",
        "warm_up_seconds": "warm-up {:.0f} s",
        "peak_mib": "{:,.0f} MiB",
    }
    figures = {} if result.name.startswith("compile") else result.figures
    return ", ".join(form.format(figures[key]) for key, form in forms.items() if key in figures)


def _card() -> str:
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run it all on the CPU, at small sizes")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-report.md"), metavar="FILE")
    flags = parser.parse_args()
    device = "cpu" if flags.cpu else "cuda"
    try:
        resolve_device(device)
        flags.report.parent.mkdir(parents=True, exist_ok=True)
        flags.report.touch()
    except UsageError as error:
        complain(
            f"There is no GPU to check: {str(error).partition(', but ')[2].partition('. ')[0]}."
        )
        complain("Add --cpu (make test-gpu ARGS=--cpu) to run the same checks on the CPU.")
        return 2
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    if flags.cpu:  # or torch first builds and runs a trial program for each vector instruction set
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    results, text = [], ""
    for result in check(device):  # so that what was found stays, whatever stops the rest
        results.append(result)
        flags.report.write_text(text := report(results, device), encoding="utf-8")
    say(f"{text}\nThe report is in {flags.report}.")
    return int(any(x.problem for x in results))


if __name__ == "__main__":
    sys.exit(main())
