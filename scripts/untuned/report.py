"""The suite's arithmetic and its tables."""

from dataclasses import dataclass
from statistics import mean

from mappo.cli.terminal import table
from untuned.runs import Result
from untuned.tasks import ASIDE, Task


@dataclass(frozen=True)
class Outcome:
    """One player on one task, over the seeds."""

    score: float  # in the task's own units
    normalised: float
    worst: float  # normalised, as is `best`
    best: float
    steps: float
    seconds: float

    @classmethod
    def of(cls, task: Task, results: list[Result], random: float) -> "Outcome":
        each = [task.normalised(result.score, random) for result in results]
        return cls(
            score=mean(result.score for result in results),
            normalised=mean(each),
            worst=min(each),
            best=max(each),
            steps=mean(result.steps for result in results),
            seconds=mean(result.seconds for result in results),
        )

    def cells(self) -> list[str]:
        seeds = f"{self.worst:.2f} to {self.best:.2f}"
        return [f"{self.score:.4g}", f"{self.normalised:.2f}", seeds, f"{self.seconds:.1f}"]


Outcomes = dict[Task, Outcome]
CELLS = ["score", "normalised", "seeds", "CPU s"]


def scores(ours: Outcomes, random: dict[Task, float]) -> str:
    rows = [["task", "steps", *CELLS, "random", "best", "target"]]
    for task, found in ours.items():
        known = f"{random[task]:.4g}", f"{task.best:g}", _target(task, found, random[task])
        rows.append([task.name, f"{found.steps:,.0f}", *found.cells(), *known])
    for name, tasks in _parts(ours).items():
        seconds = sum(ours[task].seconds for task in tasks)
        rows.append([name, "", "", f"{_mean(ours, tasks):.2f}", "", f"{seconds:.1f}", "", "", ""])
    return table(rows, indent=0)


def comparison(ours: Outcomes, theirs: Outcomes, commit: str) -> str:
    rows = [[commit, *CELLS, "our gain", "our time", ""]]
    both = {task: found for task, found in theirs.items() if task in ours}
    for task, found in both.items():
        gain, time = ours[task].normalised - found.normalised, ours[task].seconds / found.seconds
        remark = "below its worst seed" if ours[task].normalised < found.worst else ""
        rows.append([task.name, *found.cells(), f"{gain:+.2f}", f"{time:.2f}x", remark])
    for name, tasks in _parts(both).items():
        before = _mean(theirs, tasks)
        gain = _mean(ours, tasks) - before
        rows.append([name, "", f"{before:.2f}", "", "", f"{gain:+.2f}", "", ""])
    return table(rows, indent=0)


def search(ours: Outcomes, theirs: Outcomes, drawn: dict[Task, dict[str, Outcome]]) -> str:
    """Each task's best setting, and how much of the way to it we have come from `theirs`."""
    rows = [["best random setting", *CELLS, "way", "keys"]]
    best: Outcomes = {}

    def way(tasks: list[Task]) -> str:
        if not all(task in ours and task in theirs for task in tasks):
            return ""
        start = _mean(theirs, tasks)
        gain, room = _mean(ours, tasks) - start, _mean(best, tasks) - start
        return f"{gain / room:.0%}" if room > 0 else "no room"

    for task, settings in drawn.items():
        keys, best[task] = max(settings.items(), key=lambda item: item[1].normalised)
        rows.append([task.name, *best[task].cells(), way([task]), keys])
    for name, tasks in _parts(best).items():
        rows.append([name, "", f"{_mean(best, tasks):.2f}", "", "", way(tasks), ""])
    return table(rows, indent=0)


def race(peer: Outcomes, budgets: dict[Task, dict[str, Outcome]]) -> str:
    """The smallest of our budgets that ends at the peer's score or above it."""
    rows = [["Stable-Baselines3", *CELLS, "we need steps", "of its", "CPU s", "of its"]]
    for task, theirs in peer.items():
        needed = ["not reached", "", "", ""]
        if enough := [x for x in budgets[task].values() if x.normalised >= theirs.normalised]:
            ours = min(enough, key=lambda found: found.steps)
            needed = [f"{ours.steps:,.0f}", f"{ours.steps / theirs.steps:.0%}"]
            needed += [f"{ours.seconds:.1f}", f"{ours.seconds / theirs.seconds:.0%}"]
        rows.append([task.name, *theirs.cells(), *needed])
    return table(rows, indent=0)


def _target(task: Task, found: Outcome, random: float) -> str:
    if task.target is None:
        return ""
    met = found.normalised >= task.normalised(task.target, random)
    return f"{task.target:g} {'met' if met else 'missed'}"


def _parts(outcomes: Outcomes) -> dict[str, list[Task]]:
    """The tasks that are set aside have a mean of their own."""
    parts = {
        "for tuning": [task for task in outcomes if task not in ASIDE],
        "set aside": [task for task in outcomes if task in ASIDE],
    }
    return {f"all {len(tasks)} {name}": tasks for name, tasks in parts.items() if tasks}


def _mean(outcomes: Outcomes, tasks: list[Task]) -> float:
    """Worse than random counts as 0, or one task could outweigh all the others."""
    return mean(max(0, outcomes[task].normalised) for task in tasks)
