"""A report's tables as LaTeX, for `booktabs`. Users' names stay text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from mappo.studies.aggregate import Aggregate
from mappo.studies.tables import Result, Table, decimals_for, definitions
from mappo.studies.text import marked, visible

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma "
    "sigma tau upsilon varphi chi psi omega"
)
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_SYMBOLS = {
    **{chr(0x3B1 + index): name for index, name in enumerate(_GREEK.split()) if name != "o"},
    **dict(zip("ΓΔΘΛΞΠΣΥΦΨΩ", _CAPITALS.split(), strict=True)),
    **{"ϵ": "epsilon", "ϕ": "phi", "≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"},
}
_ESCAPES = {
    **{x: f"\\{x}" for x in "#$%&_{}"},
    **{x: f"{{{x}}}" for x in "[*"},  # at the start of a row, they would be options of \\
    **{x: rf"\ensuremath{{\{name}}}" for x, name in _SYMBOLS.items()},
    "\N{MINUS SIGN}": r"\ensuremath{-}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",  # the default text font has no straight quotes
}
_MOST_MEASURES = 3  # side by side; more of them, with their intervals, are wider than a page's text
_NUMBER = r"-?\d+(?:\.\d+)?"


@dataclass(frozen=True)
class Quantity:
    """One measure of one task, for each method."""

    task: str
    measure: str
    cells: dict[str, str]  # as LaTeX


def escaped(text: str) -> str:
    text = unicodedata.normalize("NFC", visible(text))
    return re.sub(r"([-,])(?=\1)", r"\1\\/", "".join(_ESCAPES.get(x, x) for x in text))


def beyond_pdflatex(text: str) -> str:
    """The characters of a file that are in none of the Latin fonts that every LaTeX has."""
    typeset = "".join(line for line in text.splitlines() if not line.startswith("%"))
    return "".join(x for x in dict.fromkeys(typeset) if x > "\u017f" and x not in "–—‘’“”…†‡•→")  # noqa: RUF001


def results_table(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Methods against tasks, with whichever are more as the rows."""
    tasks = [table.panel.title_among([x.panel for x in tables]) for table in tables]
    one_task = len(set(tasks)) == 1
    quantities = [
        Quantity(task, measure, cells)
        for task, table in zip(tasks, tables, strict=True)
        for measure, cells in _measures(table, one_task, alone=len(tables) == 1)
    ]
    one_measure = not one_task and len({x.measure for x in quantities}) == 1
    results = [result for table in tables for result in table.results]
    methods = list(dict.fromkeys(result.line.method for result in results))

    rows = [[escaped(quantities[0].measure) if one_measure else "", *map(escaped, methods)]]
    for each in quantities:
        name = each.measure if one_task else each.task
        if not (one_task or one_measure):
            name += f", {each.measure}"
        rows.append([escaped(name), *(each.cells.get(x, "--") for x in methods)])
    rows.append(["seeds", *(_seeds([x for x in results if x.line.method == m]) for m in methods)])
    if (one_task and len(quantities) <= _MOST_MEASURES) or len(methods) > len(quantities):
        rows = [list(column) for column in zip(*rows, strict=True)]
    return _tabular(rows, [*(table.title for table in tables), *definitions(tables), *notes])


def aggregate_tables(found: Aggregate) -> list[str]:
    """The aggregates, and the probabilities."""
    return [
        _tabular(
            [list(map(escaped, heading)), *([escaped(x[0]), *map(_numeric, x[1:])] for x in rows)],
            [title, *found.definitions()],
        )
        for title, (heading, *rows) in found.tables()
    ]


def _measures(table: Table, one_task: bool, alone: bool) -> list[tuple[str, dict[str, str]]]:
    """The cells by measure. Of several tasks, scores stand for final where every line has one."""
    metric, columns = table.panel.metric_title, {}
    is_whole = all(result.scoring for result in table.results)
    if one_task or not is_whole:
        columns["final"] = f"final {metric}"
    if table.mode and (one_task or is_whole):
        columns["score"] = f"{table.mode} {metric}"
    if alone:
        columns |= {name: table.panel.titled(name) for name in table.episode_metrics}
    return [(heading, _cells(table, name, one_task)) for name, heading in columns.items()]


def _cells(table: Table, name: str, one_task: bool) -> dict[str, str]:
    """Of several tasks, each cell says how many seeds have finished, if not all have."""
    decimals, cells = max(0, decimals_for(table.column(name)) - 1), {}
    for result in table.results:
        line, cell = result.line, result.cells[name]
        words = list(cell.marks)
        if not line.finished:
            words.append("unfinished")
        elif line.finished < line.seeds and not one_task:
            words.append(f"{line.finished} of {line.seeds} seeds")
        cells[line.method] = _numeric(marked(cell.text(decimals), words))
    return cells


def _seeds(results: Sequence[Result]) -> str:
    """Such as `3`, `3--5` for several tasks, or `2--3 of 3` if some have not finished."""

    def span(counts: list[int]) -> str:
        return "--".join(dict.fromkeys(map(str, (min(counts), max(counts)))))

    finished, seeds = [x.line.finished for x in results], [x.line.seeds for x in results]
    return span(seeds) if finished == seeds else f"{span(finished)} of {span(seeds)}"


def _numeric(cell: str) -> str:
    """A cell of ours, with real minus signs and with its interval and its marks in small type."""
    if not (start := re.match(rf"{_NUMBER}(?: \[.*?\])?(?= \(|$)", cell)):
        return "--" if cell == "-" else escaped(cell)
    number, _, interval = re.sub(_NUMBER, r"$\g<0>$", start[0]).partition(" ")
    small = (interval + escaped(cell[start.end() :])).strip()
    return rf"{number} {{\scriptsize{small}}}" if small else number


def _tabular(rows: Sequence[Sequence[str]], comments: Sequence[str]) -> str:
    heading, *body = (" & ".join(row) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{l{'c' * (len(rows[0]) - 1)}}}"
    lines = [f"% {visible(text)}" for text in (r"Needs \usepackage{booktabs}.", *comments)]
    lines += [start, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
