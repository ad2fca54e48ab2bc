"""`mappo.evaluate`: a saved or given policy, scored on whole episodes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mappo.config import Config
from mappo.config.flat import settings
from mappo.config.keys import revised
from mappo.config.roles import Role
from mappo.errors import UsageError
from mappo.groups import as_globs
from mappo.inference import video as videos
from mappo.inference.eval_config import (
    check_seed,
    episode_count,
    evaluation_config,
    read_changes,
    run_config,
)
from mappo.inference.match import Match, Score
from mappo.inference.players import Setup, held_opponents, load_players
from mappo.models.networks import Maker
from mappo.policy import Policy
from mappo.run.atomic import write_atomically
from mappo.run.policy_file import run_around
from mappo.run.trust import allow_config
from mappo.spec import EnvSpec
from mappo.system.devices import resolve_device


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    lineup: Setup
    """Who played, and in which environment."""
    scores: dict[str, Score]
    """Each group's returns. A group that took part in no episode has none."""
    final: dict[str, float]
    """The environment's metrics at an episode's last step, averaged over the episodes."""


def evaluate(
    policy: Policy | str | os.PathLike[str],
    *overrides: str,
    episodes: int = 100,
    sample: bool = False,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    env: Callable[..., Any] | None = None,
    encoder: Maker | None = None,
    actor: Maker | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play whole episodes with a `Policy`, or with a run folder, a policy file or a checkpoint.

    `overrides` set `env.*`, `fixed.*`, `groups` and `device`, over the settings of the run that a
    path lies in. `env` makes one environment, in place of `env.id`. `encoder` and `actor` are as
    in `Policy.load`. `video` names a `.gif` or `.mp4` file for one more episode. Actions are
    greedy unless `sample` is true.
    """
    changes, run = read_changes(overrides), None
    episodes = episode_count(episodes)
    check_seed(seed)
    target = None if video is None else Path(video).expanduser()
    if target:
        videos.check_target(target)
    if not isinstance(policy, Policy):
        run = run_around(Path(policy).expanduser())
        policy = Policy.load(policy, encoder=encoder, actor=actor, trust=trust)
    stored = run_config(run) if run else Config(groups=as_globs(EnvSpec(policy.groups)))
    setup = load_for_evaluation(evaluation_config(stored, changes, trust), env)
    match, policy = Match(setup), policy.to(setup.device)
    if target:  # first, since an environment that cannot draw should say so at once
        write_atomically(target, videos.encode(match.frames(policy, sample, seed), target.suffix))
    return Evaluation(setup, *match.results(policy, episodes, sample, seed))


def load_for_evaluation(config: Config, env: Callable[..., Any] | None = None) -> Setup:
    """It asks for trust only in what it uses. A policy's file asks for that in its models."""
    if env is not None:
        config = revised(config, {"env.id": None})
    elif config.env.id is None:
        raise UsageError(
            "Nothing beside this policy names its environment. Add env.id=... (or env= in Python)."
        )
    held = held_opponents(config)
    unused = settings(config).keys() - settings(config, Role.PLAY).keys()
    with allow_config(config, unused=unused | held.keys()):
        return load_players(config, resolve_device(config.device), env=env, held=held, adapt=True)
