"""The environments of one stretch of training, as the collector sees them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mappo.adapters.access import access_to
from mappo.adapters.reach import Request
from mappo.adapters.wrappers import EmptySlotRewards, TerminalTimeLimits, regrouped
from mappo.algorithm.collector import Collector
from mappo.algorithm.teams import DeathMasking
from mappo.spec import BatchedEnv, View, can_cut
from mappo.system.global_streams import OwnStreams
from mappo.system.seeds import stream_seed
from mappo.training.build import RunParts


class OpenedEnvs:
    """`env` is what the source opened. `wrapped` has the run's groups, teams and time limits."""

    def __init__(
        self, parts: RunParts, history: Sequence[Request], *, rank: int, env_steps: int
    ) -> None:
        plan, source = parts.plan, parts.source
        self._in_this_process = not (source.batched or plan.workers)
        has_state, pin = parts.networks.state is not None, plan.config.rollout.pin_workers
        # A constructor draws the same numbers after a resume.
        self._streams = OwnStreams(stream_seed(plan.seed, "constructors", rank))
        with self.streams():
            self.env: Any = source.open(plan.envs, plan.workers, has_state, pin_workers=pin)
        try:
            self.wrapped = self._wrap(parts)
            # With the step in the seeds, a run that must restart its episodes gets new ones.
            seed = stream_seed(plan.seed, "environment", rank, env_steps)
            self._streams = OwnStreams(stream_seed(plan.seed, "globals", rank, env_steps))
            access_to(self.env).follow(history, seed)
            with self.streams():
                self.first_view = self.wrapped.reset(seed)
        except BaseException:
            self.env.close()
            raise

    def streams(self) -> AbstractContextManager[None]:
        """Python environments in this process get global streams of their own, as in a worker."""
        return self._streams.in_use() if self._in_this_process else nullcontext()

    @property
    def dead(self) -> dict[str, torch.Tensor] | None:
        """`[B, A]` by group: under `env.reward=team`, who is kept live after its death."""
        return self._death_masking.dead if self._death_masking else None

    @property
    def can_cut(self) -> bool:
        return can_cut(self.env)

    @property
    def fixed_length(self) -> int | None:
        """The steps that every episode lasts, if a task declares that."""
        return getattr(self.env, "fixed_length", None)

    def cut_episodes(self, envs: torch.Tensor, collector: Collector) -> None:
        """After a rollout, start new episodes where `envs [B]` is set."""
        with self.streams(), torch.no_grad():
            collector.cut(envs, self._regrouped.cut_episodes(envs))
        for dead in (self.dead or {}).values():
            dead[envs] = False
        self.continue_from(collector.view)

    def continue_from(self, view: View) -> None:
        """Note which slots the environment itself has live in this view."""
        for name, live in self._rewards.live.items():
            live.copy_(view.groups[name].live)
            if self.dead:
                live &= ~self.dead[name]

    def _wrap(self, parts: RunParts) -> BatchedEnv:
        keys, env = parts.plan.config.env, regrouped(self.env, parts.plan.spec, parts.device)
        self._regrouped: Any = env
        self._rewards, self._death_masking = EmptySlotRewards(env), None
        if not getattr(self.env, "all_slots_live", False):
            env = self._rewards
        if keys.reward == "team":
            env = self._death_masking = DeathMasking(env)
        return TerminalTimeLimits(env) if keys.time_limit == "terminal" else env
