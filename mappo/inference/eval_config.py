"""The settings that a run is evaluated on."""

from collections.abc import Mapping
from typing import Any

from mappo.config import Config
from mappo.config.keys import revised

MOST_PROCESSES = 8


def for_evaluation(config: Config) -> Config:
    """The config with `eval.env.kwargs` laid over `env.kwargs`."""
    return revised(config, {"env.kwargs": _merged(config.env.kwargs, config.eval.env.kwargs)})


def most_envs(config: Config) -> int | None:
    """A limit on the Python environments that are open at once, for a simulator that needs one.

    A run with one environment has not shown that there can be two.
    """
    trained = MOST_PROCESSES if config.rollout.envs == "auto" else config.rollout.envs
    if config.env.per_process:
        return min(trained, MOST_PROCESSES * config.env.per_process)
    return 1 if trained == 1 else None


def _merged(base: Any, changes: Any) -> Any:
    """As on the command line, an entry of a nested mapping leaves its neighbours as they are."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{name: _merged(base.get(name), x) for name, x in changes.items()}}
