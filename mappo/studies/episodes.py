"""The metrics of whole episodes, such as a win rate, that a table shows beside the return."""

from dataclasses import dataclass
from pathlib import Path

from mappo.studies.experiments import RETURNS, Line


@dataclass(frozen=True)
class EpisodeMetric:
    """One `final/KEY` of one line. Sampled and greedy play differ, so it has a single source."""

    source: str  # score, training or evaluation
    values: dict[Path, float]  # by run


def episode_metrics(line: Line, metric: str) -> dict[str, EpisodeMetric]:
    """From the line's scores where they have it, and otherwise from where `metric` comes."""
    if metric not in RETURNS:
        return {}
    prefix, source = ("", "training") if metric == "return" else ("eval/", "evaluation")
    logged, scored = dict[str, EpisodeMetric](), dict[str, EpisodeMetric]()
    for run in line.runs:
        for name, value in run.per_episode.items():
            if name.startswith(f"{prefix}final/"):
                found = logged.setdefault(name.removeprefix(prefix), EpisodeMetric(source, {}))
                found.values[run.folder] = value
    for folder, score in line.scores.items():
        for name, value in score.per_episode.items():
            scored.setdefault(name, EpisodeMetric("score", {})).values[folder] = value
    return logged | scored
