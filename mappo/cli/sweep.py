"""`mappo sweep`."""

import shlex
import shutil
import signal
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from mappo.cli.eval import add_mode_flags
from mappo.cli.report import tables_text
from mappo.cli.terminal import Parser, complain, program, say, table
from mappo.config import parse_overrides
from mappo.errors import RunError, UsageError
from mappo.inference.eval_config import episode_count
from mappo.studies.experiments import arrange
from mappo.studies.search import read_runs
from mappo.studies.sweep import MOST_RUNS, Sweep, claimed, plan_sweep
from mappo.studies.tables import remarks, tabulate
from mappo.studies.text import counted, visible
from mappo.system.signals import Terminated, sigterm_raises

if TYPE_CHECKING:
    from mappo.studies.jobs import Job, Share

FULL_BYTES = 1 << 20  # a disk with less room than this is full
EXAMPLES = """examples:
  mappo sweep spread --seeds 5
  mappo sweep spread --seeds 3 steps=1e6 --grid ppo.lr=1e-3,4e-3 'model.hidden=[64,64],[128,128]'
  mappo sweep --seeds 3 --grid env.id=mappo/spread,mappo/reference
  mappo sweep spread --seeds 5 --eval env.id=mpe/simple_spread-v4

A policy is scored in its own mode, unless you give --sample or --greedy.
--grid and --eval take every word up to the next option. `mappo train --help` lists the keys."""


def run(words: list[str]) -> None:
    flags, words = _arguments(words)
    sweep = plan_sweep(words, flags.grid, flags.seeds, flags.out)
    parse_overrides(flags.eval)

    import torch

    from mappo.run.repeat import repeat_notes
    from mappo.studies.gpus import survey
    from mappo.studies.jobs import missing_jobs, refuse_changed_code, share_out
    from mappo.studies.preflight import check
    from mappo.studies.scheduler import run_jobs
    from mappo.studies.view import SweepView
    from mappo.system.cpus import cpu_allowance
    from mappo.system.devices import device_memory

    # A shell starts a background job with Ctrl-C ignored, and a scheduler may still send it.
    with suppress(ValueError):
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for note in repeat_notes(sweep.variants[0].config):
        complain(f"warning: {note}")
    if sweep.kept:
        complain(
            f"warning: {sweep.folder} goes on with the values that it began with, which are not "
            f"today's defaults: {visible(' '.join(sweep.kept))}. Another --out starts a new sweep."
        )
    needs = check(sweep.variants, flags.eval)
    refuse_changed_code(sweep, needs)
    with sigterm_raises(), claimed(sweep):
        jobs = missing_jobs(sweep, needs, flags.episodes, flags.eval, flags.sample)
        gpus = survey() if any(need.gpu for need in needs) else ()
        host = device_memory(torch.device("cpu"))
        shares = share_out(jobs, flags.jobs, cpu_allowance(), gpus, host.free)
        say(_opening(sweep, jobs, shares))
        try:
            with SweepView(jobs) as view:
                failed = run_jobs(jobs, shares, view)
        except (KeyboardInterrupt, Terminated):
            complain(f"Stopped. Run the same command again to finish {sweep.folder}.")
            raise
    refuse_changed_code(sweep, needs)  # a file may have been edited meanwhile
    _close(sweep)
    if failed:
        raise RunError(_failures([(jobs[index], code) for index, code in sorted(failed.items())]))


def _arguments(words: list[str]) -> tuple[Namespace, list[str]]:
    parser = Parser(
        "sweep",
        "[PRESET | FILE.yaml] --seeds N [key=value ...] [--grid key=a,b ...] [options]",
        f"Train and score each point of a grid with each seed, in parallel: up to {MOST_RUNS:,} "
        "runs.\nThe same command again finishes what is missing, also with more seeds or values.",
        EXAMPLES,
    )
    add = parser.add_argument
    add("--seeds", type=int, required=True, metavar="N", help="N seeds from 0, or from seed=S")
    add("--grid", nargs="+", action="extend", default=[], metavar="key=a,b", help="values to try")
    add("--jobs", type=int, metavar="N", help="runs at a time; one per core, as GPU memory allows")
    add("--out", metavar="DIR", help="runs/NAME-sweep-HASH by default")
    add(
        "--episodes",
        type=float,
        metavar="N",
        help="to score; 300 in tensor tasks, else 100; 0 skips",
    )
    add("--eval", nargs="+", action="extend", default=[], metavar="key=value", help="for scoring")
    add_mode_flags(parser)
    flags, words = parser.parse_known_args(words)
    for name in ("seeds", "jobs"):
        if (value := getattr(flags, name)) is not None and value < 1:
            raise UsageError(f"--{name} must be 1 or more, but is {value}.")
    if flags.episodes is not None:
        flags.episodes = episode_count(flags.episodes, least=0)
    if flags.episodes == 0 and (flags.eval or flags.sample is not None):
        option = "--eval" if flags.eval else "--sample" if flags.sample else "--greedy"
        raise UsageError(
            f"{option} is for the scoring, which --episodes 0 skips. Drop one of them."
        )
    return flags, words


def _opening(sweep: Sweep, jobs: list["Job"], shares: list["Share"]) -> str:
    seeds, variants = len(sweep.seeds), len(sweep.variants)
    training = sum(job.train for job in jobs)
    counts = {
        "to train": training,
        "to score": len(jobs) - training,
        "already done": seeds * variants - len(jobs),
    }
    size = f"{counted(variants, 'config')} x {counted(seeds, 'seed')}"
    state = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    rows = [("sweep", str(sweep.folder)), ("runs", f"{size}: {state}")]
    if jobs:
        named = {job.config.device for job in jobs if job.needs.gpu}
        pinned = all(":" in device for device in named)
        gpus = named if pinned else {share.gpu for share in shares}
        where = f", on {counted(len(gpus), 'GPU')}" if gpus else ""
        each = counted(shares[0].cores, "core")
        rows.append(("at a time", f"{len(shares)}, with {each} each{where}"))
    return table(rows, indent=0)


def _close(sweep: Sweep) -> None:
    folders = [
        sweep.run_folder(variant, seed) for variant in sweep.variants for seed in sweep.seeds
    ]
    runs, unread = read_runs(folders, "return")
    if any(run.steps for run in runs):
        tables = [tabulate(panel) for panel in arrange(runs, "return")]
        say(f"\n{tables_text(tables, [], unread + remarks(tables))}")
        report = f"{program('mappo')} report {shlex.quote(str(sweep.folder))}"
        say(f"\nSaved in {sweep.folder}. Next:\n  {report}  # curves and tables")


def _failures(failed: list[tuple["Job", int]]) -> str:
    lines = [f"{counted(len(failed), 'run')} failed. The same command tries again."]
    for job, code in failed:
        why = f"it was killed by signal {-code}" if code < 0 else _last_words(job, code)
        lines += [f"  {job.label}: {why}", f"    log: {job.log}"]
    with suppress(OSError):  # on a full disk, a run cannot even say so in its log
        if shutil.disk_usage(failed[0][0].folder).free < FULL_BYTES:
            lines.append("The disk is full. Free some space first.")
    return "\n".join(lines)


def _last_words(job: "Job", code: int) -> str:
    """Our own message if the log ends in one, and otherwise the end of the traceback."""
    with suppress(OSError, IndexError):
        lines = job.log.read_text("utf-8", "replace").strip().splitlines()
        ours = [line for line in lines[-3:] if line.startswith("error: ")]
        return (ours or lines)[-1].removeprefix("error: ")[:300]
    return f"it ended with code {code}"
