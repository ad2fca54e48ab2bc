"""Runs that differ only in seed are a line. The lines of an environment and group are a panel."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from mappo.errors import UsageError
from mappo.studies.runs import Run, flat_settings
from mappo.studies.scores import SavedScore

Settings = dict[str, str]

RETURNS = ("return", "eval/return")  # the metrics that a greedy score can stand beside
# Keys that say where a run went, and not what it learnt. They count only if a sweep varies them.
INCIDENTAL = (
    *("device", "threads", "rollout.workers", "ppo.block_steps", "env.timeout_seconds", "trust"),
    *("checkpoint.every_seconds", "checkpoint.keep", "replay", "cpu_tapes", "rollout.pin_workers"),
    *("cuda_graphs", "compile", "checkpoint.best", "histograms", "env.per_process", "env.restarts"),
    *("env.max_items", "env.max_edges"),
)
# Keys that mostly follow from others. A label has them only if it needs them.
DERIVED = ("groups", "model.agent_id", "critic.pool", "critic.own_observation", "schedule_steps")
FEW_KEYS = 3
# A label says nothing of an argument that was not passed, or of a change that no resume made.
_OPTIONAL = re.compile(r"\.kwargs\.|^resumed\.")


@dataclass(frozen=True)
class Line:
    label: str
    method: str  # what it has in common with the same line of another environment
    settings: Settings
    runs: list[Run]  # those that count: the finished ones, if there are any
    unfinished: list[Run]  # the other seeds
    repeats: list[tuple[Run, Run]]  # each run that repeats a seed, with the one that was kept

    @property
    def seeds(self) -> int:
        return len(self.runs) + len(self.unfinished)

    @property
    def scores(self) -> dict[Path, SavedScore]:
        """By run. A rescoring that was cut short leaves two kinds, of which the newer counts."""
        scores = {run.folder: run.score for run in self.runs if run.score}
        newest = max(scores.values(), key=lambda score: score.written, default=None)
        return {run: x for run, x in scores.items() if newest and x.scoring == newest.scoring}


@dataclass(frozen=True)
class Panel:
    environment: str
    metric: str
    group: str  # empty if the metric belongs to none, or was never logged
    lines: list[Line]
    titles: Mapping[str, str] = field(default_factory=dict)  # the user's, for the three names above

    def titled(self, name: str) -> str:
        return self.titles.get(name, name)

    @property
    def of_agents(self) -> bool:
        """Whether `group` is a group of agents, and not the end of a name like `time/update`."""
        own = {f"return/{self.group}", f"kl/{self.group}"}
        logged = (run.logged for line in self.lines for run in line.runs)
        return self.metric in RETURNS or any(own & names for names in logged)

    @property
    def title(self) -> str:
        group = self.titles.get(self.group, "group " * self.of_agents + self.group)
        return self.titled(self.environment) + f", {group}" * bool(self.group)

    def title_among(self, panels: Sequence["Panel"]) -> str:
        """Without the group of agents, if the environment shows no other."""
        groups = {x.group for x in panels if x.environment == self.environment and x.of_agents}
        return self.titled(self.environment) if self.of_agents and len(groups) < 2 else self.title

    @property
    def full_metric(self) -> str:
        return f"{self.metric}/{self.group}" if self.group else self.metric

    @property
    def scored(self) -> bool:
        """Whether a score has a number for this metric."""
        return self.metric in RETURNS or self.full_metric.startswith(("final/", "eval/final/"))

    def greedy(self, score: SavedScore) -> float | None:
        if self.metric in RETURNS:
            return score.returns.get(self.group)
        return score.per_episode.get(self.full_metric.removeprefix("eval/"))


def arrange(runs: Sequence[Run], metric: str) -> list[Panel]:
    if metric != "return" and not any(run.series for run in runs):
        raise _unknown(metric, {name for run in runs for name in run.logged})
    environments: dict[str, list[Run]] = {}
    for run in runs:
        environments.setdefault(_environment(run), []).append(run)
    panels = []
    for environment in sorted(environments, key=_natural):
        lines = _lines(environments[environment])
        groups = list(dict.fromkeys(group for line in lines for group in _groups(line, metric)))
        for group in groups or [""]:
            shown = [x for x in lines if group in (_groups(x, metric) or [group])]
            panels.append(Panel(environment, metric, group, shown))
    return panels


def _groups(line: Line, metric: str) -> list[str]:
    """An evaluation that fixes one agent makes groups that the training did not have."""
    scores = [run.score for run in line.runs if run.score and metric in RETURNS]
    logged = [group for run in line.runs for group in run.series]
    return logged + [group for score in scores for group in score.returns]


def _environment(run: Run) -> str:
    """Its id, and every key that can change the scale of its returns."""
    settings, env = flat_settings(run.config), run.config.env
    words = [
        f"{key.removeprefix('env.kwargs.')}={value}"
        for key, value in sorted(settings.items())
        if key.startswith("env.kwargs.")
    ]
    words += [f"env.max_steps={env.max_steps}"] if env.max_steps else []
    name = (run.in_code or {}).get("env") or env.id or run.config.name or "environment"
    return f"{name} ({', '.join(words)})" if words else name


def _lines(runs: Sequence[Run]) -> list[Line]:
    ignored = set(INCIDENTAL) - {key for run in runs for key in run.swept}
    families: dict[frozenset[tuple[str, str]], tuple[Settings, list[Run]]] = {}
    for run in runs:
        settings = {k: x for k, x in flat_settings(run.config).items() if k not in ignored}
        settings |= run.in_code or {}
        settings["name"] = run.config.name or run.folder.name
        families.setdefault(frozenset(settings.items()), (settings, []))[1].append(run)
    every = [settings for settings, _ in families.values()]
    # A run is named after its environment or preset, so a name that all lines share is no method.
    one_name = len({settings["name"] for settings in every}) == 1
    lines = []
    for words, (settings, members) in zip(_labels(every, runs), families.values(), strict=True):
        method = words[1:] if one_name and words[1:] else words
        lines.append(_line(" ".join(words), " ".join(method), settings, members))
    return sorted(lines, key=lambda line: _natural(line.label))


def _line(label: str, method: str, settings: Settings, runs: Sequence[Run]) -> Line:
    """A repeated seed counts once, as it would narrow an interval without adding evidence."""
    kept: dict[object, Run] = {}
    repeats = []
    for run in sorted(runs, key=lambda run: (-run.steps, run.score is None)):
        first = kept.setdefault(run.folder if run.config.seed == "auto" else run.config.seed, run)
        if first is not run:
            repeats.append((run, first))
    seeds = [kept[seed] for seed in sorted(kept, key=str)]
    counted = [run for run in seeds if run.finished] or [run for run in seeds if run.steps] or seeds
    folders = {run.folder for run in counted}
    unfinished = [run for run in seeds if run.folder not in folders]
    return Line(label, method, settings, counted, unfinished, repeats)


def _labels(lines: Sequence[Settings], runs: Sequence[Run]) -> list[list[str]]:
    """Each line's name and keys. Where many keys differ, as in presets, names stand for those."""
    swept = {key for run in runs for key in run.swept}
    overall, labels = _telling_keys(lines, swept), []
    names = {line["name"] for line in lines}
    if len(overall) <= FEW_KEYS:
        keys = dict.fromkeys(names, overall)
    else:
        keys = {n: _telling_keys([x for x in lines if x["name"] == n], swept) for n in names}
    for line in lines:
        shown = (key for key in keys[line["name"]] if key in line or not _OPTIONAL.search(key))
        words = (f"{key}={line.get(key, 'null')}" for key in shown)
        labels.append([line["name"], *words])
    return labels


def _telling_keys(lines: Sequence[Settings], swept: set[str]) -> list[str]:
    def kinds(keys: Iterable[str]) -> int:
        return len({tuple(line.get(key) for key in keys) for line in lines})

    every = dict.fromkeys(key for line in lines for key in line if key != "name")
    differing = [key for key in every if kinds([key]) > 1]
    keys = [key for key in differing if key not in DERIVED or key in swept]
    for key in differing:
        if kinds(["name", *keys, key]) > kinds(["name", *keys]):
            keys.append(key)
    return keys


def _natural(text: str) -> list[str | float]:
    """Sorts 64 before 128, and 1e-05 before 0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _unknown(metric: str, logged: set[str]) -> UsageError:
    names = sorted({name.rpartition("/")[0] or name for name in logged} - {"env_steps", "seconds"})
    close = get_close_matches(metric, {*names, *logged}, 1)
    advice = f"Did you mean {close[0]}?" if close else f"They have: {', '.join(names) or 'none'}."
    return UsageError(f"These runs have no metric {metric!r}. {advice}")
