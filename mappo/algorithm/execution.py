"""How the algorithm's functions are run. The classes here just call them.

`mappo.replay` has faster ones with the same methods, which give the same results up to rounding.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import call
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Jobs:
    """Runs calls that do not depend on each other."""

    shares = 1  # into how many equal parts to cut a minibatch, so that every thread has work

    def run(self, jobs: Iterable[Callable[[], Any]]) -> Iterator[Any]:
        """The result of each job, in their order."""
        return map(call, jobs)


class Replay:
    def __call__(self, method: F, *parts: object) -> F:
        """What to call in place of `method`, until it or one of the `parts` that it runs changes.

        Callbacks may change any of them, so ask again for every rollout and every update.
        """
        return method

    def task_step(self, method: F) -> F:
        """The same for a built-in task's step whose clock is on the device."""
        return method

    def ignoring(self, owner: object, *names: str) -> "Replay":
        """For methods that do not read these attributes, which may change with every rollout."""
        return self

    def jobs(self, functions: Iterable[Callable[..., Any]]) -> AbstractContextManager[Jobs]:
        """A way to run many calls of these functions, which came from `self(...)`."""
        return nullcontext(Jobs())


AS_WRITTEN = Replay()
