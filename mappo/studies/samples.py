"""The numbers that the runs of a line give to a cell of a table."""

from dataclasses import dataclass, field
from pathlib import Path

from mappo.studies.experiments import RETURNS, Line, Panel
from mappo.studies.rules import Rule, curve_rule, score_rule


@dataclass(frozen=True)
class Sample:
    """One number of each run of a line. Scores and curves differ, so it has a single source."""

    source: str  # score, training or evaluation
    values: dict[Path, float] = field(default_factory=dict)  # by run
    rules: list[Rule] = field(default_factory=list)
    bounds: list[float] = field(default_factory=list)  # for values that may be too modest

    def add(self, run: Path, value: float, rule: Rule) -> None:
        self.values[run] = value
        self.rules.append(rule)


def measure(line: Line, panel: Panel, name: str) -> Sample:
    """`name` is final, best or score. A run that has no such number is left out."""
    if name == "score":
        found = Sample("score")
        for folder, score in line.scores.items():
            if (value := panel.score_of(score)) is not None:
                found.add(folder, value, score_rule(score))
        return found
    found = Sample("evaluation" if panel.metric.startswith("eval/") else "training")
    for run in line.runs:
        if series := run.series.get(panel.group):
            value = series.final() if name == "final" else series.best(panel.lower)
            found.add(run.folder, value, curve_rule(series))
            if name == "best":
                found.bounds.append(series.extreme(panel.lower))
    return found


def episode_metrics(line: Line, metric: str) -> dict[str, Sample]:
    """Each `final/KEY`: from the line's scores if they have it, else from where `metric` comes."""
    if metric not in RETURNS:
        return {}
    prefix, source = ("", "training") if metric == "return" else ("eval/", "evaluation")
    logged, scored = dict[str, Sample](), dict[str, Sample]()
    for run in line.runs:
        for name, series in run.per_episode.items():
            if name.startswith(f"{prefix}final/"):
                found = logged.setdefault(name.removeprefix(prefix), Sample(source))
                found.add(run.folder, series.final(), curve_rule(series))
    for folder, score in line.scores.items():
        for name, value in score.per_episode.items():
            if name.startswith("final/"):
                scored.setdefault(name, Sample("score")).add(folder, value, score_rule(score))
    return logged | scored
