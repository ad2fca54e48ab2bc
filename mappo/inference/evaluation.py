"""`mappo.evaluate`: a saved or given policy, scored on whole episodes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mappo.errors import UsageError
from mappo.inference import video as videos
from mappo.inference.match import Match, Score
from mappo.inference.setup import EvaluationSetup, read_changes, run_config, set_up
from mappo.models.networks import Maker
from mappo.policy import Policy
from mappo.run.atomic import write_atomically
from mappo.run.policy_file import run_around


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    lineup: EvaluationSetup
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
    if episodes < 1 or not 0 <= seed < 2**63:
        raise UsageError(f"Give 1 or more episodes and a seed from 0, not {episodes} and {seed}.")
    target = None if video is None else Path(video).expanduser()
    if target:
        videos.check_target(target)
    if not isinstance(policy, Policy):
        run = run_around(Path(policy).expanduser())
        policy = Policy.load(policy, encoder=encoder, actor=actor, trust=trust)
    setup = set_up(run_config(run) if run else None, policy.groups, changes, env, trust)
    match = Match(setup.source, setup.spec, setup.players, setup.device, setup.most_envs)
    policy = policy.to(setup.device)
    if target:  # first, since an environment that cannot draw should say so at once
        write_atomically(target, videos.encode(match.frames(policy, sample, seed), target.suffix))
    return Evaluation(setup, *match.results(policy, episodes, sample, seed))
