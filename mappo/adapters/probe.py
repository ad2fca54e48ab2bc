"""The one probe of an environment: random play, and the trace that it leaves.

`apis.play` and `batched.tasks` turn the two kinds of environment into the same events. What is
decided or doubted about an environment is then a function of the `Trace`.
"""

from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from gymnasium import Space

from mappo.adapters.space_error import SpaceError
from mappo.errors import UsageError


@dataclass(frozen=True)
class Step:
    """One step of an environment, or the steps of a batch of them."""

    rewards: Sequence[Sequence[float]]  # by environment and agent; rows of zeros may be left out
    acted: Collection[Hashable]  # the agents
    ended: int  # episodes
    count: int = 1  # steps, over all environments
    waited: bool = False  # an agent was alive, and it was not its turn
    signals: Collection[str] = ()  # the keys of a batch's signals
    # The rest is known only of a Python environment.
    age: int = 0  # of the episode, with this step
    truncated: bool = False
    blank: bool = False  # every observation was all zeros
    seconds: float = 0.0


@dataclass(frozen=True)
class Reading:
    """A value as the environment returned it. Its next step may write over it."""

    owner: str  # an agent or a group, in words
    name: str  # "observation", or that of the state
    space: Space
    value: Any
    when: str
    stacked: bool = False  # each leaf is an array with a row for each value


@dataclass(frozen=True)
class Fault:
    """A value that is not as it was declared."""

    owner: str
    error: SpaceError
    when: str
    step: int = 0  # how many steps the probe had taken


@dataclass(frozen=True)
class Doubt:
    """What is allowed, but looks wrong."""

    topic: str
    text: str


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)  # by topic

    @property
    def step_count(self) -> int:
        return sum(step.count for step in self.steps)

    @property
    def episodes(self) -> int:
        return sum(step.ended for step in self.steps)


Play = Generator[Step | Reading | Fault | Doubt, None, None]
ValueCheck = Callable[[Reading], Iterable[SpaceError]]


def probe(
    play: Play,
    check: ValueCheck = lambda reading: (),
    *,
    enough: Callable[[Trace], bool] = lambda trace: False,
    strict: bool = False,
) -> Trace:
    """Follow the play to its end, or until there is `enough`. Each reading is checked at once.

    With `strict`, a fault that training would refuse as bad input is raised. Other faults, such as
    NaN, may be accidents of these episodes, which the run reports if they recur.
    """
    trace = Trace()
    with closing(play):
        for event in play:
            if isinstance(event, Reading):
                faults = [Fault(event.owner, error, event.when) for error in check(event)]
            else:
                faults = [event] if isinstance(event, Fault) else []
            for fault in faults:
                if strict and fault.error.kind is UsageError:
                    raise fault.error.error(fault.owner, f"{fault.when} returned")
                trace.faults.append(replace(fault, step=len(trace.steps)))
            if isinstance(event, Doubt):
                trace.doubts[event.topic] = event.text
            if isinstance(event, Step):
                trace.steps.append(event)
            if isinstance(event, Step | Fault) and enough(trace):
                break
    return trace
