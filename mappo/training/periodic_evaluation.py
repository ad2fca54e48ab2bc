"""Evaluation during training. It has environments and a seed of its own, so it changes nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from time import perf_counter
from typing import Any

from mappo.config.keys import revised
from mappo.errors import UsageError
from mappo.inference import video
from mappo.inference.eval_config import for_evaluation
from mappo.inference.match import Match
from mappo.inference.players import Setup, load_players
from mappo.inference.seeded_envs import own_global_randomness
from mappo.policy import Policy
from mappo.system.seeds import stream_seed
from mappo.training.build import RunParts


class PeriodicEvaluation:
    """Keeps its environments from the first evaluation until `close`."""

    def __init__(self, parts: RunParts, env: Callable[..., Any] | None) -> None:
        """`env` is the environment's factory, if that was given in code."""
        plan = parts.plan
        self._config = plan.config.eval
        self._seed = stream_seed(plan.seed, "evaluation")  # the same episodes every time
        setup = parts.setup
        if self._config.env.kwargs:
            with self._naming_kwargs(), own_global_randomness(parts.device):
                setup = _on_other_settings(parts, env)
        self._match = Match(setup, keep_envs=True)

    def check(self, policy: Policy) -> None:
        """Find out now, and not at the first evaluation, that it cannot be played or drawn."""
        with self._naming_kwargs():
            self._match.players(policy)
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


def _on_other_settings(parts: RunParts, env: Callable[..., Any] | None) -> Setup:
    """With `eval.env.kwargs`, which may also change the number of agents."""
    config = revised(for_evaluation(parts.plan.config), {"league.others": {}})
    held, restarts = parts.setup.opponents, parts.source.restarts
    return load_players(config, parts.device, env=env, held=held, restarts=restarts)
