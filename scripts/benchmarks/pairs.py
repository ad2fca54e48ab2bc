"""Two trainers in one process take turns, so that both meet the same noise."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any
from unittest.mock import patch

FAST_PATHS = ("threads", "interpreter", "rollout-tape", "fused-gru", "fused-lstm", "small-conv")


def long_run(config: Any) -> dict[str, float]:
    """An update at 20,000 optimiser steps against one at 200."""
    from mappo import Trainer

    late, early = Trainer(config).loop, Trainer(config).loop
    for loop, steps in ((late, 20_000), (early, 200)):
        while loop.step()["optimizer_steps"] < steps:
            pass
    return _take_turns(late, early)


def league(config: Any) -> dict[str, float]:
    """An update with a full pool against one with no league."""
    from mappo import Trainer

    loops = Trainer(config).loop, Trainer(config.replace("league.past=0")).loop
    for loop in loops * config.league.size:
        loop.step()
    return _take_turns(*loops)


def without(path: str, config: Any) -> dict[str, float]:
    """An update with one fast path switched off against one with all of them."""
    from mappo import Memory, Trainer
    from mappo.algorithm.execution import AS_WRITTEN, Jobs
    from mappo.models.fused.small_conv import SmallConv2d
    from mappo.replay import interpreter

    slow: Any = Trainer(config).loop
    # Unlike an assignment, a patch fails if the attribute has been renamed.
    if path == "threads":
        patch.object(slow.learner.replay, "_jobs", Jobs()).start()
    elif path == "rollout-tape":
        patch.object(slow._phases, "_rollout", AS_WRITTEN).start()
    elif kind := {"fused-gru": Memory, "fused-lstm": Memory, "small-conv": SmallConv2d}.get(path):
        for layer in (x for x in slow.networks.modules() if isinstance(x, kind)):
            patch.object(layer, "fused", False).start()
    fast, usual = Trainer(config).loop, interpreter.program
    for loop, program in ((slow, _from_python if path == "interpreter" else usual), (fast, usual)):
        with patch.object(interpreter, "program", program):
            for _ in range(3):
                loop.step()
    return _take_turns(slow, fast)


def _take_turns(*loops: Any) -> dict[str, float]:
    rounds = [[loop.step() for loop in loops] for _ in range(15)]
    seconds = [[x["time/collect"] + x["time/update"] for x in pair] for pair in rounds]
    speed = loops[0].steps_per_update / median(one for one, _ in seconds)
    return {"steps_per_second": speed, "ratio": median(one / other for one, other in seconds)}


def _from_python(steps: Sequence[Any]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            results = step.operation(**step.arguments)
            results = results if isinstance(results, tuple) else (results,)
            for target, result in zip(step.copies, results, strict=False):
                if target is not None:
                    target.copy_(result)

    return run
