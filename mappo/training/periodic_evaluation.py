"""Evaluation during training. It has environments and a seed of its own, so it changes nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from time import perf_counter
from typing import Any

from mappo.adapters.source import open_source
from mappo.errors import UsageError
from mappo.groups import assign_groups, difference, single_out
from mappo.inference import video
from mappo.inference.eval_config import for_evaluation, most_envs
from mappo.inference.match import Match
from mappo.inference.players import EarlierRun, fixed_players
from mappo.inference.seeded_envs import own_global_randomness
from mappo.policy import Policy
from mappo.spec import GroupSpec
from mappo.system.seeds import stream_seed
from mappo.training.build import RunParts


class PeriodicEvaluation:
    """Keeps its environments from the first evaluation until `close`."""

    def __init__(self, parts: RunParts, env: Callable[..., Any] | None) -> None:
        """`env` is the environment's factory, if that was given in code."""
        plan = parts.plan
        self._config = plan.config.eval
        self._seed = stream_seed(plan.seed, "evaluation")  # the same episodes every time
        if self._config.env.kwargs:
            with self._naming_kwargs(), own_global_randomness(parts.device):
                self._match = _on_other_settings(parts, env)
        else:
            fixed = {name: parts.networks.players[name] for name in plan.config.fixed}
            most = most_envs(plan.config)
            self._match = Match(parts.source, plan.spec, fixed, parts.device, most, keep_envs=True)

    def check(self, policy: Policy) -> None:
        """Find out now, and not at the first evaluation, that it cannot be played or drawn."""
        with self._naming_kwargs():
            for name, group in self._match.spec.groups.items():
                if name not in self._match.fixed:
                    policy.actor_for(group)
        if self._config.video:
            frames = self._match.frames(policy, self._config.sample, self._seed)
            with closing(self), closing(frames):
                next(frames)

    def due(self, steps_before: int, steps: int, last: bool) -> bool:
        every = self._config.every_steps
        return every is not None and (last or steps // every > steps_before // every)

    def evaluate(self, policy: Policy) -> tuple[dict[str, float], bytes | None]:
        """The metrics, and a GIF if one is wanted."""
        began, config, gif = perf_counter(), self._config, None
        metrics: dict[str, float] = {"eval/episodes": config.episodes}
        scores, final = self._match.results(policy, config.episodes, config.sample, self._seed)
        for name, score in scores.items():
            metrics[f"eval/return/{name}"] = score.mean
            metrics[f"eval/episode_length/{name}"] = score.length
        metrics |= {f"eval/final/{name}": mean for name, mean in final.items()}
        if config.video:
            gif = video.encode(self._match.frames(policy, config.sample, self._seed))
        return metrics | {"time/eval": perf_counter() - began}, gif

    def close(self) -> None:
        """Let go of the environments. A later evaluation opens them again."""
        self._match.close()

    @contextmanager
    def _naming_kwargs(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"With eval.env.kwargs={self._config.env.kwargs}: {error}") from None


def _on_other_settings(parts: RunParts, env: Callable[..., Any] | None) -> Match:
    """A match on `eval.env.kwargs`, which may also change the number of agents."""
    config, device = for_evaluation(parts.plan.config), parts.device
    allowed, restarts = config.rollout.workers != 0, getattr(parts.source, "restarts", None)
    source = open_source(config.env, env, device, workers_allowed=allowed, restarts=restarts)
    spec = single_out(assign_groups(source.spec, config.groups), config.fixed)
    players = parts.networks.players
    wanted = {name: how for name, how in config.fixed.items() if name in spec.groups}
    fixed = {k: players[k] for k in wanted if _alike(players[k].group, spec.groups[k])}
    changed = {name: how for name, how in wanted.items() if name not in fixed}
    held = {k: players[k].saved for k in changed if isinstance(players[k], EarlierRun)}
    anew = fixed_players(spec, changed, config.model, device, True, held)  # all are loaded already
    fixed |= {name: player.to(device) for name, player in anew.items()}
    return Match(source, spec, fixed, device, most_envs(config), keep_envs=True)


def _alike(one: GroupSpec, other: GroupSpec) -> bool:
    return one.agents == other.agents and difference(one, other) is None
