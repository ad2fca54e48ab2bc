"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, TextIO, cast

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from mappo.config import Config
from mappo.run.printing import Output, printable, say

if TYPE_CHECKING:  # a report prints durations, and needs no torch
    from mappo.run.checkpoints import Counters

LINE_SECONDS, BAR_SECONDS = 5.0, 0.2


class ProgressView:
    """Draws only between updates, and leaves the cursor and `sys.stdout` to a debugger."""

    def __init__(self, config: Config, counters: "Counters", shown: bool = True) -> None:
        self._total, self._seconds, self._shown = config.steps, config.max_seconds or inf, shown
        self._since: tuple[float, int] = (monotonic(), counters.env_steps)
        self._printed = float("-inf")
        self._console = terminal() if shown else None
        if self._console:
            _draw(self._console, self._share(counters), "starting")

    def show(self, metrics: Mapping[str, float], counters: "Counters") -> None:
        now, steps, share = monotonic(), counters.env_steps, self._share(counters)
        too_soon = now - self._printed < (BAR_SECONDS if self._console else LINE_SECONDS)
        if not self._shown or (too_soon and share < 1):
            return
        self._printed = now
        rate = (steps - self._since[1]) / max(now - self._since[0], 1e-9)
        soonest = min((self._total - steps) / rate, self._seconds - counters.all_seconds)
        left = duration(max(soonest, 0))
        line = f"{_short(steps)}/{_short(self._total)} steps  {rate:,.0f}/s  {left} left"
        line += league_text(metrics)
        scores = [_early_text(metrics), f"return {returns_text(metrics)}", finals_text(metrics)]
        line = "  ".join([line, *filter(None, scores)])
        if self._console:
            _draw(self._console, share, line)
        else:
            say(line)

    def __enter__(self) -> "ProgressView":
        return self

    def __exit__(self, *_: object) -> None:
        if self._console:
            self._console.file.write("\n")

    def _share(self, counters: "Counters") -> float:
        return max(counters.env_steps / self._total, counters.all_seconds / self._seconds)


def terminal() -> Console | None:
    """The standard output, if a bar can be drawn on it."""
    console = Console(file=cast(TextIO, Output(sys.stdout)))
    return console if sys.stdout.isatty() and not console.is_dumb_terminal else None


def _draw(console: Console, share: float, line: str) -> None:
    """The bar fills its row, so whatever anyone prints next wraps onto a row of its own."""
    row = Table.grid(Column(ratio=1), Column(no_wrap=True, overflow="crop"), expand=True)
    text = printable(line, sys.stdout).replace("\n", " ")
    row.add_row(ProgressBar(total=1, completed=share), Text(f" {text}"))
    with console.capture() as drawn:
        console.print(row)
    console.file.write("\r" + drawn.get().rstrip("\n"))


def returns_text(metrics: Mapping[str, float], most: int = 3) -> str:
    found = {k.removeprefix("return/"): x for k, x in metrics.items() if k.startswith("return/")}
    return _listed(found, most) or "(too few episodes have ended)"


def _early_text(metrics: Mapping[str, float], most: int = 3) -> str:
    """The reward per step, until there is a return to show."""
    if any(key.startswith("return/") for key in metrics):
        return ""
    return _listed({k: x for k, x in metrics.items() if k.startswith("step_reward/")}, most)


def league_text(metrics: Mapping[str, float]) -> str:
    if "league/score" not in metrics:
        return ""
    return (
        f"  rating {metrics['league/rating']:z.0f}, {metrics['league/score']:.0%} against the pool"
    )


def finals_text(metrics: Mapping[str, float], most: int = 3) -> str:
    """The metrics of episodes' last steps, such as a win rate. Empty if there are none."""
    return _listed({k: x for k, x in metrics.items() if k.startswith("final/")}, most)


def _listed(values: Mapping[str, float], most: int) -> str:
    parts = [f"{name} {value:.4g}" for name, value in values.items()]
    return ", ".join([*parts[:most], "..."] if len(parts) > most else parts)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _short(steps: int) -> str:
    if steps >= 1e6:
        return f"{steps / 1e6:.2f}M"
    return f"{steps / 1e3:.0f}k" if steps >= 1e4 else str(steps)
