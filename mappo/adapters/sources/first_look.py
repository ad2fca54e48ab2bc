"""One instance of a Python environment, built to find its API and spaces, and closed again."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from mappo.adapters.apis.configured import GameMaker, Settings
from mappo.adapters.apis.detect import detect
from mappo.adapters.batched.tasks import is_task
from mappo.adapters.batched.torchrl.batch import is_torchrl
from mappo.adapters.batched.vmas import is_vmas
from mappo.adapters.checks.survey import GameFacts, survey
from mappo.adapters.checks.wrapper_state import WrapperStates
from mappo.adapters.factory import Factory, Identity, close_env
from mappo.adapters.sources.bridges import stop_if_own_batching
from mappo.adapters.varying import Capacities
from mappo.adapters.vector.indices import take_indices
from mappo.adapters.vector.module_settings import ModuleSettings
from mappo.adapters.vector.process import START_SECONDS, WorkerFailure, run_apart
from mappo.adapters.vector.restarts import Crash, Restarts
from mappo.config.keys import EnvConfig
from mappo.errors import MappoWarning, UsageError
from mappo.system.global_streams import OwnStreams
from mappo.system.ranks import Ranks

RETRIES = 2  # an environment that keeps failing in its first steps is broken, not unlucky

FirstLook = tuple[GameMaker, GameFacts]


def first_look(
    factory: Factory, config: EnvConfig, restarts: Restarts, apart: ModuleSettings | None
) -> FirstLook:
    """With `apart`, in a process that has those settings, where a crash costs a restart."""
    ranks = Ranks.current()
    indices = take_indices(1, 0, ranks.rank, ranks.size, training=False)
    look = partial(_look, factory, config, indices.of(0, 0))
    try:
        return look(0) if apart is None else _look_apart(look, config, restarts, apart)
    finally:
        indices.release()


def _look(factory: Factory, config: EnvConfig, identity: Identity, seed: int) -> FirstLook:
    with OwnStreams(seed).in_use():
        env = factory.build(identity)
        try:
            stop_if_own_batching(env, factory.name)
            if is_vmas(env) or is_torchrl(env) or is_task(env):
                raise UsageError(
                    f"{factory.name} returns a batch of environments, but has no num_envs "
                    "parameter. Give it (num_envs, device) and pass both on."
                )
            as_game = detect(env, Settings.of(config))
            wrappers, game = WrapperStates(env), as_game(env)
            facts = survey(game, config)
            most = Capacities(config.max_items, config.max_edges)
            facts = replace(facts, flaw=wrappers.running_statistics(game, most))
        finally:
            close_env(env)
    if "libsumo" in sys.modules and config.per_process != 1:
        message = (
            "libsumo holds one simulation per process, so environments that share a process step "
            "each other's traffic. If this one uses libsumo, set env.per_process=1."
        )
        warnings.warn(message, MappoWarning, stacklevel=1)
    return as_game, facts


def _look_apart(
    look: Callable[[int], FirstLook], config: EnvConfig, restarts: Restarts, modules: ModuleSettings
) -> FirstLook:
    attempt, patience = 0, START_SECONDS + 5 * config.timeout_seconds
    while True:
        try:
            found, caught = run_apart(
                partial(_with_warnings, partial(look, attempt)), patience, modules
            )
            break
        except WorkerFailure as failure:
            if (attempt := attempt + 1) > RETRIES:
                raise
            restarts.spend(Crash(range(1), str(failure)))
    for category, text in caught:
        warnings.warn(text, category, stacklevel=2)
    return found


def _with_warnings(function: Callable[[], Any]) -> tuple[Any, list[tuple[type[Warning], str]]]:
    with warnings.catch_warnings(record=True) as caught:
        return function(), [(x.category, str(x.message)) for x in caught]
