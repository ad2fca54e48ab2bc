"""Statistics that keep up with a run's first rollout.

The first observations say nothing of the spread to come if every episode starts alike. So for one
rollout, the normalisers also learn from each step that they would get badly wrong, before the
actors see it. The rollout stores the features that the actors were given.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mappo.algorithm.collector import Collector
from mappo.models.networks import Networks
from mappo.spec import BatchedEnv, TimeStep
from mappo.system.ranks import Ranks
from mappo.trees import Tree

LARGEST_MEAN_SQUARE = 3.0  # of a step's standardised readings, which should be about 1


@contextmanager
def statistics_keeping_up(collector: Collector, ranks: Ranks) -> Iterator[None]:
    env = collector.env
    watched: Any = _WatchedEnv(env, collector.networks, ranks)
    collector.env = watched
    try:
        yield
    finally:
        collector.env = env


class _WatchedEnv:
    def __init__(self, env: BatchedEnv, networks: Networks, ranks: Ranks) -> None:
        self._env, self._networks, self._ranks = env, networks, ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        step, networks = self._env.step(actions), self._networks
        view, held = step.view, networks.held_statistics()
        seen = [
            (networks.players[name].featurizer, slots.observation, slots.observed)
            for name, slots in view.groups.items()
            if name not in held
        ]
        if networks.state is not None:
            seen.append((networks.state, view.state, view.first.new_ones(view.first.shape)))
        wrong = [x.misfit(tree, observed) > LARGEST_MEAN_SQUARE for x, tree, observed in seen]
        for is_wrong, (featurizer, tree, observed) in zip(
            self._ranks.any(wrong), seen, strict=True
        ):
            if is_wrong:
                featurizer.update(tree, observed, self._ranks)
        return step
