"""A report's numbers, as rows of text, and the notes that stand under them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import floor, log10
from statistics import fmean

from mappo.run.progress import duration
from mappo.studies.episodes import episode_metrics
from mappo.studies.experiments import Line, Panel
from mappo.studies.notes import line_notes
from mappo.studies.scores import Scoring
from mappo.studies.statistics import WINDOW_PERCENT, Estimate, Interval, estimate, final_and_best
from mappo.studies.text import counted, visible

MEASURES = ("final", "best", "greedy")
INTERVALS = {
    "t": "95% interval from Student's t",
    "bootstrap": "95% percentile bootstrap interval, which is too narrow for few seeds",
}
FEWEST_TRIMMED = 4  # with fewer seeds, the interquartile mean is the mean
SOURCES = {
    "score": "the greedy episodes",
    "training": f"the last {WINDOW_PERCENT}% of training",
    "evaluation": f"the last {WINDOW_PERCENT}% of the evaluations",
}


@dataclass(frozen=True)
class Result:
    """One line in one panel."""

    line: Line
    steps: float  # means over its runs
    seconds: float
    measures: dict[str, Estimate | None]
    per_episode: dict[str, tuple[str, Estimate | None]]  # by `final/KEY`, with its source
    scoring: Scoring | None
    notes: list[str]  # on the runs that were left out or merged

    @property
    def finished(self) -> int:
        return sum(run.finished for run in self.line.runs)


@dataclass(frozen=True)
class Table:
    panel: Panel
    results: list[Result]
    interval: Interval

    @property
    def title(self) -> str:
        return visible(f"{self.panel.title}: {self.panel.titled(self.panel.metric)}")

    @property
    def trimmed(self) -> bool:
        """Whether it has columns for the interquartile mean."""
        return any(len(result.line.runs) >= FEWEST_TRIMMED for result in self.results)

    @property
    def episode_metrics(self) -> list[str]:
        return sorted({name for result in self.results for name in result.per_episode})

    def cells(self) -> list[list[str]]:
        """The heading, and then one row for each line."""
        measures = MEASURES if any(result.scoring for result in self.results) else MEASURES[:2]
        kinds = ("", " IQM") if self.trimmed else ("",)
        rows = [["run", "seeds", "steps", "time", *(m + kind for m in measures for kind in kinds)]]
        decimals = decimals_for(x for result in self.results for x in result.measures.values())
        for result in self.results:
            seeds = result.line.seeds
            count = f"{result.finished} of {seeds}" if result.finished < seeds else str(seeds)
            row = [result.line.label, count, f"{result.steps:,.0f}", duration(result.seconds)]
            for measure in measures:
                cells = _estimate_cells(result.measures[measure], len(result.line.runs), decimals)
                row += cells[: len(kinds)]
            rows.append(row)
        for name in self.episode_metrics:
            column = [self.panel.titled(name), *self._episode_cells(name)]
            for row, cell in zip(rows, column, strict=True):
                row.append(cell)
        return [list(map(visible, row)) for row in rows]

    def _episode_cells(self, name: str) -> list[str]:
        """A number that is not from a score says so, if the table has scores."""
        pairs = [result.per_episode.get(name, ("score", None)) for result in self.results]
        decimals = decimals_for(found for _, found in pairs)
        scored = any(result.scoring for result in self.results)
        cells = []
        for result, (source, found) in zip(self.results, pairs, strict=True):
            text = _estimate_cells(found, len(result.line.runs), decimals)[0]
            cells.append(f"{text} ({source})" if scored and source != "score" else text)
        return cells


def tabulate(panel: Panel, interval: Interval = "t") -> Table:
    return Table(panel, [_result(line, panel, interval) for line in panel.lines], interval)


def interval_text(value: float, interval: tuple[float, float] | None, decimals: int) -> str:
    ends = ", ".join(f"{x:z.{decimals}f}" for x in interval or ())
    return f"{value:z.{decimals}f} [{ends}]" if ends else f"{value:z.{decimals}f}"


def definitions(tables: Sequence[Table]) -> list[str]:
    """What stands under the tables."""
    results = [result for table in tables for result in table.results]
    metrics = dict.fromkeys(table.panel.metric for table in tables)
    what = " or ".join("training return per agent" if x == "return" else x for x in metrics)
    with_scores = (t.panel.metric for t in tables if any(x.scoring for x in t.results))
    scored = " or ".join(dict.fromkeys(x.removeprefix("eval/") for x in with_scores))
    notes = [
        f"final: a run's mean {what} over the last {WINDOW_PERCENT}% of its updates. "
        "best: the highest mean of any such window.",
        f"Each is the mean over seeds [with its {INTERVALS[tables[0].interval]}].",
    ]
    if any(table.trimmed for table in tables):
        notes[-1] += " IQM is their interquartile mean."
    scorings: dict[Scoring, list[str]] = {}
    for table in tables:
        for result in table.results:
            if result.scoring:
                name = table.panel.titled(table.panel.environment)
                if len({other.scoring for other in table.results}) > 1:
                    name = f"{result.line.label} in {name}"
                scorings.setdefault(result.scoring, []).append(name)
    for scoring, names in scorings.items():
        which = f" (for {'; '.join(dict.fromkeys(names))})" if len(scorings) > 1 else ""
        notes.append(f"greedy: the final policy's mean {scored} over {scoring}{which}.")
    notes += _episode_definitions(results, tables[0].panel)
    if any(result.finished < result.line.seeds for result in results):
        notes.append(
            "seeds: so many of the runs have finished, and only those count. If none has, the "
            "unfinished ones count as they stand."
        )
    if any(result.measures["final"] is None for result in results):
        notes.append("-: nothing was logged. A return needs an episode that has ended.")
    return notes


def remarks(tables: Sequence[Table]) -> list[str]:
    """Each note on a run that was left out or merged, once."""
    return list(dict.fromkeys(x for t in tables for result in t.results for x in result.notes))


def _episode_definitions(results: Sequence[Result], panel: Panel) -> list[str]:
    found = [(name, source) for x in results for name, (source, _) in x.per_episode.items()]
    used = {source for _, source in found}
    where = [text for source, text in SOURCES.items() if source in used]
    if len(where) > 1:
        where[1] += " where a line has none in its scores"
    names = ", ".join(visible(panel.titled(name)) for name in sorted({name for name, _ in found}))
    text = (
        f"{names}: the value at an episode's last step, averaged over {', or over '.join(where)}."
    )
    return [text] if found else []


def _result(line: Line, panel: Panel, interval: Interval) -> Result:
    runs, group = line.runs, panel.group
    pairs = [final_and_best(run.series[group].values) for run in runs if group in run.series]
    scores = list(line.scores.values())
    greedy = [x for score in scores if (x := panel.greedy(score)) is not None]
    values = ([final for final, _ in pairs], [best for _, best in pairs], greedy)
    per_episode = {
        name: (found.source, estimate(list(found.values.values()), interval))
        for name, found in episode_metrics(line, panel.metric).items()
    }
    return Result(
        line=line,
        steps=fmean(run.steps for run in runs),
        seconds=fmean(run.seconds for run in runs),
        measures={name: estimate(x, interval) for name, x in zip(MEASURES, values, strict=True)},
        per_episode=per_episode,
        scoring=scores[0].scoring if greedy else None,
        notes=line_notes(line, panel),
    )


def decimals_for(estimates: Iterable[Estimate | None]) -> int:
    """Four digits of the smallest mean, but at most five of the largest."""
    sizes = [abs(x.mean) for x in estimates if x and x.mean]
    if not sizes:
        return 2
    return max(0, min(3 - floor(log10(min(sizes))), 4 - floor(log10(max(sizes))), 8))


def _estimate_cells(found: Estimate | None, runs: int, decimals: int) -> list[str]:
    if found is None:
        return ["-", "-"]
    text = interval_text(found.mean, found.mean_interval, decimals)
    if found.seeds < runs:
        text += f" ({counted(found.seeds, 'seed')})"
    return [text, f"{found.iqm:.{decimals}f}"]
