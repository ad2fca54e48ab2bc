"""Switching one fast path off in a new trainer, to measure what it gains."""

from collections.abc import Callable, Sequence
from typing import Any

NAMES = ("threads", "interpreter", "rollout-tape", "fused-gru")


def switch_off(name: str, trainer: Any) -> None:
    from mappo import Memory
    from mappo.algorithm.execution import AS_WRITTEN, Jobs
    from mappo.replay import interpreter

    if name == "threads":
        trainer.loop.learner.replay._jobs = Jobs()
    elif name == "interpreter":
        interpreter.program = _from_python
    elif name == "rollout-tape":
        trainer.loop._replay_rollout = AS_WRITTEN
    elif name == "fused-gru":
        for memory in (x for x in trainer.networks.modules() if isinstance(x, Memory)):
            memory.fused = False


def _from_python(steps: Sequence[Any]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            results = step.operation(**step.arguments)
            for target, x in zip(step.copies, results if isinstance(results, tuple) else [results]):  # noqa: B905
                if target is not None:
                    target.copy_(x)

    return run
