"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from mappo.run.printing import printable, say

LINE_SECONDS = 5.0


class ProgressView:
    def __init__(self, done: int, total: int, shown: bool = True) -> None:
        self._total, self._shown = total, shown
        self._since: tuple[float, int] = (monotonic(), done)
        self._printed = float("-inf")
        self._bar = None
        if shown and sys.stdout.isatty() and not Console().is_dumb_terminal:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            self._bar = Progress(
                BarColumn(bar_width=None), text, console=Console(), auto_refresh=False, expand=True
            )
            self._task = self._bar.add_task("starting", total=total, completed=done)
            self._bar.start()

    def show(self, metrics: Mapping[str, float]) -> None:
        now, steps = monotonic(), int(metrics["env_steps"])
        too_soon = now - self._printed < (0.2 if self._bar else LINE_SECONDS)
        if not self._shown or (too_soon and steps < self._total):
            return
        self._printed = now
        rate = (steps - self._since[1]) / max(now - self._since[0], 1e-9)
        left = duration(max(self._total - steps, 0) / rate)
        line = f"{_short(steps)}/{_short(self._total)} steps  {rate:,.0f}/s  {left} left"
        line += f"  return {returns_text(metrics)}"
        if self._bar:
            line = printable(line, sys.stdout)
            self._bar.update(self._task, completed=steps, description=line, refresh=True)
        else:
            say(line)

    def __enter__(self) -> "ProgressView":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()


def returns_text(metrics: Mapping[str, float], most: int = 3) -> str:
    found = {k.removeprefix("return/"): x for k, x in metrics.items() if k.startswith("return/")}
    parts = [f"{name} {value:.4g}" for name, value in found.items()]
    return ", ".join(parts[:most] + ["..."] * (len(parts) > most)) or "(no episode has ended)"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _short(steps: int) -> str:
    if steps >= 1e6:
        return f"{steps / 1e6:.2f}M"
    return f"{steps / 1e3:.0f}k" if steps >= 1e4 else str(steps)
