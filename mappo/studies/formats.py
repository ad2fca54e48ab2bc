"""A report's tables as Markdown and as CSV. Users' names stay text in both."""

import csv
import re
from collections.abc import Sequence
from io import StringIO

from mappo.studies.aggregate import Aggregate
from mappo.studies.rules import MODE, OLD_CURVE
from mappo.studies.statistics import Estimate, estimate
from mappo.studies.tables import MEASURES, Result, Table, definitions
from mappo.studies.text import visible

PARTS = ("seeds", "mean", "low", "high", "iqm", "iqm_low", "iqm_high")  # of an estimate
MODES = ("sampled", "greedy")  # each has the scores of the seeds that played in it


def markdown(
    tables: Sequence[Table],
    aggregates: Sequence[Aggregate],
    notes: Sequence[str],
    figures: Sequence[str],
) -> str:
    blocks = [_figure(name) for name in figures]
    blocks += [_table(table.title, table.cells()) for table in tables]
    blocks.append("\n".join(f"- {_escaped(text)}" for text in definitions(tables)))
    for each in aggregates:
        blocks += [_table(title, cells) for title, cells in each.tables()]
        blocks.append("\n".join(f"- {_escaped(text)}" for text in each.definitions()))
    if notes:
        blocks += ["### Notes", "\n".join(f"- {_escaped(note)}" for note in notes)]
    return "\n\n".join(blocks) + "\n"


def comma_separated(tables: Sequence[Table]) -> str:
    per_episode = sorted({name for table in tables for name in table.episode_metrics})
    heading = ["environment", "group", "metric", "run", "seeds", "finished", "steps", "seconds"]
    heading += [*(f"{measure}_{part}" for measure in MEASURES + MODES for part in PARTS)]
    heading += ["mode", "scoring", "old_curves"]
    heading += [f"{name}_{part}" for name in per_episode for part in (*PARTS, "source")]
    rows: list[Sequence[object]] = [[*heading, "notes", "interval"]]
    for table in tables:
        panel = table.panel
        for result in table.results:
            row: list[object] = [panel.environment, panel.group, panel.metric, result.line.label]
            row += [result.line.seeds, result.line.finished]
            row += [round(result.steps), round(result.seconds, 3)]
            row += [x for name in MEASURES for x in _numbers(result.cells[name].estimate)]
            row += _scores_by_mode(result, table)
            row.append(sum(OLD_CURVE in x.values() for x in result.cells["final"].sample.rules))
            for name in per_episode:
                cell = result.cells.get(name)
                found = cell.estimate if cell else None
                row += [*_numbers(found), cell.sample.source if cell and found else ""]
            rows.append([*row, " ".join(result.notes), table.interval])
    return _csv(rows)


def aggregate_files(aggregates: Sequence[Aggregate]) -> dict[str, str]:
    """The aggregates, and each run's number that went into them, as CSV."""
    heading = ["metric", "measure", "statistic", "method", "against", "value", "low", "high"]
    summary: list[Sequence[object]] = [[*heading, "runs", "finished", "rules"]]
    runs: list[Sequence[object]] = [
        ["metric", "measure", "environment", "method", "folder", "value", "normalised"]
    ]
    for each in aggregates:
        start = each.metric, each.measure
        found = [(k, name, "", x) for name, row in each.statistics.items() for k, x in row.items()]
        found += [("improvement", *pair, x) for pair, x in each.improvements.items()]
        for statistic, name, against, x in found:
            method = each.methods[name]
            numbers = [x.value, *(x.interval or ("", "")), method.seeds, method.finished]
            summary.append([*start, statistic, name, against, *numbers, ", ".join(method.marks)])
        for task in each.tasks:
            runs += [
                [*start, task.environment, method, str(folder), value, task.normalised(value)]
                for method, values in task.values.items()
                for folder, value in values.items()
            ]
    return {"aggregate.csv": _csv(summary), "aggregate-runs.csv": _csv(runs)}


def _figure(name: str) -> str:
    """Markdown cannot show a PDF, so that gets a link."""
    about = "Learning curves" if name.startswith("curves") else "Aggregates over the tasks"
    link = f"[{about}]({name})"
    return link if name.endswith(".pdf") else f"!{link}"


def _table(title: str, cells: Sequence[Sequence[str]]) -> str:
    heading, *rows = cells
    rule = ["---", *["---:"] * (len(heading) - 1)]
    rows = [list(map(_escaped, heading)), rule, *([_escaped(x[0]), *x[1:]] for x in rows)]
    return "\n".join([f"### {_escaped(title)}\n", *(f"| {' | '.join(row)} |" for row in rows)])


def _csv(rows: Sequence[Sequence[object]]) -> str:
    text = StringIO()
    csv.writer(text).writerows([_inert(x) if isinstance(x, str) else x for x in r] for r in rows)
    return text.getvalue()


def _scores_by_mode(result: Result, table: Table) -> list[object]:
    """The numbers of each of `MODES`, and then the mode and the scoring in words."""
    sample, row = result.cells["score"].sample, list[object]()
    pairs = list(zip(sample.values.values(), sample.rules, strict=True))
    for mode in MODES:
        row += _numbers(estimate([x for x, rule in pairs if rule[MODE] == mode], table.interval))
    modes = " and ".join(sorted({rule[MODE] for rule in sample.rules}))
    return [*row, modes, str(result.scoring or "")]


def _numbers(found: Estimate | None) -> list[object]:
    if found is None:
        return [0, *[""] * (len(PARTS) - 1)]
    mean, iqm = found.mean_interval or ("", ""), found.iqm_interval or ("", "")
    return [found.seeds, found.mean, *mean, found.iqm, *iqm]


def _escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word means nothing to it."""
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _inert(text: str) -> str:
    """Text that a spreadsheet does not take for a formula."""
    text = visible(text)
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text
