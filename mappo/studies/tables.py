"""A report's numbers, as rows for the terminal, as Markdown and as CSV."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from math import floor, log10
from statistics import fmean

from mappo.run.progress import duration
from mappo.studies.lines import RETURNS, Line, Panel
from mappo.studies.scores import Scoring
from mappo.studies.statistics import WINDOW_PERCENT, Estimate, estimate, final_and_best

MEASURES = ("final", "best", "greedy")


@dataclass(frozen=True)
class Result:
    """One line in one panel."""

    line: Line
    steps: float  # means over its runs
    seconds: float
    measures: dict[str, Estimate | None]
    scoring: Scoring | None

    @property
    def finished(self) -> int:
        return sum(run.finished for run in self.line.runs)


@dataclass(frozen=True)
class Table:
    panel: Panel
    results: list[Result]

    @property
    def title(self) -> str:
        return f"{self.panel.title}: {self.panel.metric}"

    def cells(self) -> list[list[str]]:
        """The heading, and then one row for each line."""
        measures = MEASURES if any(result.scoring for result in self.results) else MEASURES[:2]
        rows = [["run", "seeds", "steps", "time", *(x for m in measures for x in (m, "IQM"))]]
        decimals = _decimals(self.results)
        for result in self.results:
            seeds = result.line.seeds
            row = [result.line.label, f"{result.finished} of " * (result.finished < seeds)]
            row[1] += str(seeds)
            row += [f"{result.steps:,.0f}", duration(result.seconds)]
            for measure in measures:
                row += _estimate_cells(result.measures[measure], len(result.line.runs), decimals)
            rows.append(row)
        return rows


def tabulate(panel: Panel) -> Table:
    return Table(panel, [_result(line, panel) for line in panel.lines])


def definitions(tables: Sequence[Table]) -> list[str]:
    """What stands under the tables."""
    results = [result for table in tables for result in table.results]
    metric = tables[0].panel.metric
    what = "training return per agent" if metric == "return" else metric
    notes = [
        f"final: a run's mean {what} over the last {WINDOW_PERCENT}% of its updates. "
        "best: the highest mean of any such window.",
        "Each is the mean over seeds [with its 95% bootstrap interval], and then the "
        "interquartile mean (IQM).",
    ]
    scorings: dict[Scoring, list[str]] = {}
    for table in tables:
        for result in table.results:
            if result.scoring:
                name = table.panel.environment
                if len({other.scoring for other in table.results}) > 1:
                    name = f"{result.line.label} in {name}"
                scorings.setdefault(result.scoring, []).append(name)
    for scoring, names in scorings.items():
        which = f" (for {'; '.join(dict.fromkeys(names))})" if len(scorings) > 1 else ""
        notes.append(f"greedy: the final policy's mean return over {scoring}{which}.")
    if any(result.finished < result.line.seeds for result in results):
        notes.append(
            "seeds: so many of the runs have finished, and only those count. If none has, the "
            "unfinished ones count as they stand."
        )
    if any(result.measures["final"] is None for result in results):
        notes.append("-: nothing was logged. A return needs an episode that has ended.")
    return notes


def markdown(tables: Sequence[Table], notes: Sequence[str], figures: Sequence[str]) -> str:
    blocks = [f"![Learning curves]({figure})" for figure in figures]
    for table in tables:
        heading, *rows = table.cells()
        rows = [[_escaped(row[0]), *row[1:]] for row in rows]
        rule = ["---", *["---:"] * (len(heading) - 1)]
        blocks.append(f"### {_escaped(table.title)}")
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows]))
    blocks.append("\n".join(f"- {_escaped(note)}" for note in notes))
    return "\n\n".join(blocks) + "\n"


def comma_separated(tables: Sequence[Table]) -> str:
    parts = ("seeds", "mean", "low", "high", "iqm", "iqm_low", "iqm_high")
    text = StringIO()
    writer = csv.writer(text)
    heading = ["environment", "group", "metric", "run", "seeds", "finished", "steps", "seconds"]
    writer.writerow([*heading, *(f"{m}_{part}" for m in MEASURES for part in parts), "scoring"])
    for table in tables:
        panel = table.panel
        for result in table.results:
            names = (panel.environment, panel.group, panel.metric, result.line.label)
            row = [*map(_inert, names), result.line.seeds, result.finished]
            row += [round(result.steps), round(result.seconds, 3)]
            for found in (result.measures[measure] for measure in MEASURES):
                row += _estimate_numbers(found) if found else [0, *[""] * (len(parts) - 1)]
            writer.writerow([*row, result.scoring or ""])
    return text.getvalue()


def _result(line: Line, panel: Panel) -> Result:
    runs, group = line.runs, panel.group
    pairs = [final_and_best(run.series[group].values) for run in runs if group in run.series]
    scores = [run.score for run in runs if run.score and panel.metric in RETURNS]
    # A rescoring that was cut short leaves scores of two kinds, which must not be averaged.
    scoring = max(scores, key=lambda score: score.written).scoring if scores else None
    greedy = [s.returns[group] for s in scores if s.scoring == scoring and group in s.returns]
    values = ([final for final, _ in pairs], [best for _, best in pairs], greedy)
    measures = dict(zip(MEASURES, map(estimate, values), strict=True))
    steps, seconds = fmean(run.steps for run in runs), fmean(run.seconds for run in runs)
    return Result(line, steps, seconds, measures, scoring if greedy else None)


def _decimals(results: Sequence[Result]) -> int:
    """For a whole table: four digits of its smallest mean, but at most five of its largest."""
    sizes = [abs(x.mean) for result in results for x in result.measures.values() if x and x.mean]
    if not sizes:
        return 2
    return max(0, min(3 - floor(log10(min(sizes))), 4 - floor(log10(max(sizes))), 8))


def _estimate_cells(found: Estimate | None, runs: int, decimals: int) -> list[str]:
    if found is None:
        return ["-", "-"]
    text = f"{found.mean:.{decimals}f}"
    if found.mean_interval:
        low, high = found.mean_interval
        text += f" [{low:.{decimals}f}, {high:.{decimals}f}]"
    if found.seeds < runs:
        text += f" ({found.seeds} seed{'s' * (found.seeds > 1)})"
    return [text, f"{found.iqm:.{decimals}f}"]


def _estimate_numbers(found: Estimate) -> list[object]:
    mean, iqm = found.mean_interval or ("", ""), found.iqm_interval or ("", "")
    return [found.seeds, found.mean, *mean, found.iqm, *iqm]


def _escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word means nothing to it."""
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _inert(text: str) -> str:
    """Text that a spreadsheet does not take for a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text
