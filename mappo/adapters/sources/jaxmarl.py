"""A JaxMARL environment as an `EnvSource`. One object serves every batch, as it holds no state."""

import inspect
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jaxmarl.environments import MultiAgentEnv

from mappo.adapters.batched.jaxmarl.batch import JaxBatch
from mappo.adapters.batched.jaxmarl.compiled import CompiledRules
from mappo.adapters.batched.jaxmarl.episode import EpisodeRules
from mappo.adapters.batched.jaxmarl.games import JaxGame, as_game
from mappo.adapters.batched.jaxmarl.spec import KEY, action_shapes, find_spec, unread_masks
from mappo.adapters.batched.observed_masks import spec_with_observed_masks, with_observed_masks
from mappo.adapters.batched.tasks import play_batch
from mappo.adapters.checks.traces import is_zero_sum
from mappo.adapters.probe import Play, Trace
from mappo.adapters.sources.declarations import EnvSource, refuse_python_keys
from mappo.adapters.vector.restarts import Restarts
from mappo.config.keys import EnvConfig
from mappo.errors import UsageError
from mappo.trees import Tree

PROBE_ENVS = 4


class JaxSource(EnvSource):
    batched = can_save = True

    def __init__(self, env: Any, name: str, config: EnvConfig, device: torch.device) -> None:
        refuse_python_keys(config, name)
        _check_steps_without_reset(env, name)
        self._name, self._device = name, device
        self._place = _jax_device(device)
        self._game = as_game(env)
        self.api = "JaxMARL" if device.type == "cpu" else f"JaxMARL, on the {self._place.platform}"
        self._own_spec, self.turn_based = find_spec(self._game), self._game.turn_based
        self.spec = spec_with_observed_masks(self._own_spec)
        self.doubts, self.restarts = unread_masks(env, self.spec), Restarts(0)
        # No step is played beforehand, since that would compile the game once more.
        self.zero_sum = is_zero_sum(Trace(), getattr(env, "zero_sum", None))

        # Tracing a step finds what is wrong with it, and costs far less than compiling it.
        rules = EpisodeRules(self._game, self._own_spec, config)
        actions = action_shapes(self.spec)
        jax.eval_shape(lambda key, x: rules.step(rules.start(key)[0], x), KEY, actions)
        if self._game.guesses_time_limit:
            with jax.default_device(self._place):
                self._game.overrun = _overrun(rules, actions)
            if config.max_steps is None and config.time_limit != "terminal":
                self.readings = [_time_limit_reading(self._game)]
        self._compiled = CompiledRules(rules, self._place)

    def play(self) -> Play:
        with closing(self.open(PROBE_ENVS, 0, state=True)) as env:
            yield from play_batch(env, self._device, self._name)

    def open(
        self, envs: int, workers: int, state: bool, render: bool = False, pin_workers: bool = True
    ) -> Any:
        if render:
            raise UsageError(
                f"{self._name}: mappo draws no frames of JaxMARL. Leave out the video."
            )
        spec = self._own_spec if state else replace(self._own_spec, state_space=None)
        return with_observed_masks(JaxBatch(self._compiled, spec, envs, self._device))


def _check_steps_without_reset(env: Any, name: str) -> None:
    """A wrapper hands `step_env` on to what it wraps, and would be skipped without a word."""
    if inspect.getattr_static(env, "step_env", None) in (None, MultiAgentEnv.step_env):
        raise UsageError(
            f"{name} returns a {type(env).__name__}, which has no step_env() of its own. mappo "
            "calls that, since step() resets and loses the final observation. Return the "
            "environment without its wrappers, or define step_env()."
        )


def _overrun(rules: EpisodeRules, actions: dict[str, Tree]) -> int:
    """1 for a game that looks at its clock before it counts the step, as JaxMARL's MPE does."""
    limit = rules.game.time_limit(jax.eval_shape(rules.game.env.reset, KEY)[1])
    if limit is None:
        return 0

    @jax.jit  # which leaves out all of a step that its ending does not depend on
    def ends(steps_before: Any) -> Any:
        episode = rules.start(jax.random.PRNGKey(0))[0]
        clock = episode.state.step
        late = jnp.full_like(clock, steps_before)
        episode = jax.tree.map(lambda x: late if x is clock else x, episode)
        step = rules.step(episode, jax.tree.map(jnp.zeros_like, actions))[1]
        outcome = next(iter(step.outcomes.values()))
        return (outcome.terminated | outcome.truncated)[0]

    return int(not ends(limit - 1) and ends(limit))


def _time_limit_reading(game: JaxGame) -> str:
    limit = game.time_limit(jax.eval_shape(game.env.reset, KEY)[1])
    if limit is None:
        return (
            "JaxMARL has no flag for a time limit, so each ending counts as a termination, unless "
            "infos['truncation'] is set. env.max_steps=N makes step N a time limit."
        )
    origin = "one after the environment's" if game.overrun else "the environment's"
    return (
        f"An ending at step {limit}, {origin} max_steps, counts as a time limit. "
        "env.time_limit=terminal makes it a termination."
    )


def _jax_device(device: torch.device) -> Any:
    """The trainer's GPU if JAX was installed for it, and otherwise the CPU."""
    if device.type == "cuda" and jax.default_backend() == "gpu":
        index = torch.cuda.current_device() if device.index is None else device.index
        return jax.local_devices()[index]
    return jax.devices("cpu")[0]
