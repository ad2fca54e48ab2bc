"""The training loop with nothing around it: collect, check, update, count."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from mappo.adapters.reach import Request
from mappo.adapters.wrappers import EmptySlotRewards, TerminalTimeLimits, regrouped
from mappo.algorithm.batch import Estimates
from mappo.algorithm.collector import Collector
from mappo.algorithm.editing import edit_rollout
from mappo.algorithm.episodes import EpisodeLog, Episodes
from mappo.algorithm.execution import AS_WRITTEN
from mappo.algorithm.faults import any_fault, name_fault
from mappo.algorithm.learner import Learner
from mappo.algorithm.loss_inputs import NO_TERMS, Terms
from mappo.algorithm.metrics import reported_sums
from mappo.algorithm.minibatches import Chunking
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.schedules import Rates, scheduled
from mappo.algorithm.shaping import add_shaping, shaping_share
from mappo.algorithm.teams import DeathMasking, Teams
from mappo.config.keys import for_group, is_frozen, keeps_outputs
from mappo.errors import RunError, UsageError
from mappo.league.matchmaking import League
from mappo.replay.choice import choose_replay
from mappo.replay.cuda_recorder import CudaRecorder
from mappo.spec import BatchedEnv, View
from mappo.system.global_streams import OwnStreams
from mappo.system.ranks import ALONE, Ranks
from mappo.system.seeds import stream_seed
from mappo.training.build import RunParts
from mappo.training.envs import follow_history
from mappo.training.phases import Phases, is_built_in
from mappo.trees import named_leaves, tree_map, with_leaves


class Loop:
    def __init__(
        self,
        parts: RunParts,
        ranks: Ranks = ALONE,
        env_steps: int = 0,
        terms: Terms = NO_TERMS,
        on_advantages: Callable[[Estimates], None] | None = None,
        history: Sequence[Request] = (),  # what `trainer.envs` has done, and will add to
    ) -> None:
        plan, device = parts.plan, parts.device
        config, networks = plan.config, parts.networks
        self.config, self.networks, self.ranks, self.env_steps = config, networks, ranks, env_steps
        self.steps_per_update = plan.envs * plan.length * ranks.size
        tf32 = config.precision != "float32" if device.type == "cuda" else None
        if config.precision == "bfloat16":
            networks.use_bfloat16()
        if config.replay != "off" and not config.compile:
            networks.use_fused_memory()
        if device.type != "cpu":  # where launches cost more than passes through memory
            for featurizer in networks.featurizers():
                featurizer.block = plan.block_steps * plan.activation_bytes // 12  # three copies
        teams = Teams(plan.spec, config.env.teams, device) if config.env.reward == "team" else None

        self._own_keys = {
            k: for_group(config, k).ppo for k, x in config.per_group.items() if x and x.ppo
        }
        for name in networks.trained:
            networks.players[name].frozen = is_frozen(config, name)

        self._parts, self._on_advantages, self._history = parts, on_advantages, history
        env, view = self._open_envs()
        try:
            self.generator = torch.Generator(device)
            self.generator.manual_seed(stream_seed(plan.seed, "sampling", ranks.rank, env_steps))
            self.collector = Collector(
                env,
                view,
                networks,
                self.generator,
                length=plan.length,
                chunk=config.model.chunk,
                block_steps=plan.block_steps,
                keep_outputs=keeps_outputs(config),
                tf32=tf32,
            )
        except BaseException:
            self.env.close()
            raise
        chunk = self.collector.rollout.chunk
        chunking = Chunking(plan.length, plan.envs, chunk, config.ppo.minibatches, plan.block_steps)
        # Ranks must round their optimiser steps alike, so they do not divide their threads.
        threads = plan.threads if ranks.size == 1 else 1
        self.collector.replay = choose_replay(config, networks, chunking, threads)
        self.learner = Learner(
            networks,
            config.ppo,
            chunking,
            self.generator,
            per_group=self._own_keys,
            teams=teams,
            ranks=ranks,
            terms=terms,
            tf32=tf32,
            replay=self.collector.replay,
        )
        self.league: League | None = None
        if plan.sides:
            self.league = League(
                config,
                networks,
                plan.sides,
                others=parts.league_others,
                league_envs=plan.league_envs,
                steps_per_update=self.steps_per_update,
                ranks=ranks,
                generator=self.generator,
            )
        self.collector.opponents = self.league.opponents if self.league else None
        groups = plan.spec.groups
        by_life = config.env.capacity is not None
        self._logs = {
            k: EpisodeLog(plan.envs, len(g.agents), device, by_life) for k, g in groups.items()
        }
        self.episodes: dict[str, Episodes] = {}  # those that the latest rollout touched
        # A replay would freeze plain numbers.
        self._rates = tree_map(lambda _: torch.zeros((), device=device), self._scheduled())
        self._extras = self.collector.rollout.extras  # those of the latest update
        self.built_parameters = {p: p.requires_grad for p in networks.parameters()}
        self._agreed = set(networks.state_dict(keep_vars=True).values())  # equal on all ranks
        self._choose_phases()

    def reopen(self, env_steps: int) -> None:
        """Go on from an update's boundary, in new environments, as the old ones are closed."""
        self.env_steps, collector = env_steps, self.collector
        collector.env, view = self._open_envs()
        collector.restart(view)
        for log in self._logs.values():
            log.open.zero_()
        if self.league:
            self.league.restart()
        for learner in self.learner.learners:
            learner.optimizer.gradient_sum.zero_()
        self.learner.owned.optimizer.gradient_sum.zero_()
        self._choose_phases()

    def _open_envs(self) -> tuple[BatchedEnv, View]:
        plan, has_state = self._parts.plan, self.networks.state is not None
        pin = self.config.rollout.pin_workers
        source, rank = self._parts.source, self.ranks.rank
        # A constructor draws the same numbers after a resume.
        self._streams = OwnStreams(stream_seed(plan.seed, "constructors", rank))
        with self.env_streams():
            self.env: Any = source.open(plan.envs, plan.workers, has_state, pin_workers=pin)
        try:
            env = self._wrapped(regrouped(self.env, plan.spec, self._parts.device))
            # With the step in the seeds, a run that must restart its episodes gets new ones.
            seed = stream_seed(plan.seed, "environment", rank, self.env_steps)
            self._streams = OwnStreams(stream_seed(plan.seed, "globals", rank, self.env_steps))
            follow_history(self.env, self._history, seed)
            with self.env_streams():
                return env, env.reset(seed)
        except BaseException:
            self.env.close()
            raise

    def env_streams(self) -> AbstractContextManager[None]:
        """Python environments in this process get global streams of their own, as in a worker."""
        elsewhere = self._parts.source.batched or self._parts.plan.workers
        return nullcontext() if elsewhere else self._streams.in_use()

    def _choose_phases(self) -> None:
        config, device = self.config, self._parts.device
        self._phases = Phases(config, self.env, self._parts.source.batched, self.collector)
        if config.cuda_graphs and config.replay != "off" and device.type == "cuda":
            self.replay_graphs(CudaRecorder(device))

    def _wrapped(self, env: BatchedEnv) -> BatchedEnv:
        self._rewards = EmptySlotRewards(env)
        env = env if is_built_in(self.env) else self._rewards  # ours have no empty slots
        self._death_masking = DeathMasking(env) if self.config.env.reward == "team" else None
        env = self._death_masking or env
        return TerminalTimeLimits(env) if self.config.env.time_limit == "terminal" else env

    def prime(self) -> None:
        """Take statistics from the first observations, which may be far from unit scale."""
        view, players = self.collector.view, self.networks.players
        groups = {name: players[name].preprocess(view.groups[name]) for name in players}
        inputs = self.networks.critic_inputs(view, groups)
        self.networks.learn_statistics(inputs, self.ranks)

    def step(
        self,
        on_rollout: Callable[[Rollout], None] | None = None,
        also_read: dict[str, Tensor] | None = None,  # scalars that come back among the metrics
    ) -> dict[str, float]:
        """One rollout and one update. Returns their metrics, which is all that the host reads."""
        started, rollout, networks = perf_counter(), self.collector.rollout, self.networks
        if self.league:
            self.league.prepare(self.env_steps, self.collector.view.first)
        with self.env_streams():
            self.episodes, games, sums, fault = self._phases.collect(self._collect)
        sums |= self._restarts()
        sums = self._over_ranks(sums | {"fault": fault})
        share = shaping_share(self.config.env, self._progress)
        add_shaping(rollout, self.config.env.shaping, share)
        if on_rollout:
            rollout = edit_rollout(rollout, on_rollout, self._extras)
            self._extras = rollout.extras
        if rollout.done.is_cuda:
            torch.cuda.synchronize(rollout.done.device)  # for the time per phase
        collected = perf_counter()

        rates = self._scheduled()
        tree_map(Tensor.fill_, self._rates, rates)
        self._agree_on_models()
        if self._phases.update is not AS_WRITTEN:
            self.learner.follow_models(rollout)  # which cannot be part of a CUDA graph
        update = self._phases.update(self.learner.update, networks, rollout.extras)
        edit = [self._on_advantages] if self._on_advantages else []
        tensors = update(rollout, self._rates, *edit)

        metrics = self._read_and_check(tensors | (also_read or {}), sums)
        metrics |= self.league.record(games, self.env_steps) if self.league else {}
        self.env_steps += self.steps_per_update
        metrics |= {"lr": rates.lr, "entropy_weight": rates.entropy}
        metrics |= {"shaping_share": share} if self.config.env.shaping else {}
        for name, own in rates.groups.items():
            metrics |= {f"lr/{name}": own.lr, f"entropy_weight/{name}": own.entropy}
        metrics |= {"time/collect": collected - started, "time/update": perf_counter() - collected}
        return metrics

    def replay_graphs(self, recorder: CudaRecorder) -> None:
        """From here on, capture and replay what can be."""
        self._phases.use_graphs(recorder, self._why_update_needs_host())

    def _why_update_needs_host(self) -> str | None:
        if self.ranks.size > 1 or any(x.target_kl for x in self.learner.configs.values()):
            return "it has a KL stop or several ranks."
        if self.config.ppo.order == "sequential":
            return "ppo.order=sequential draws a new order of the groups for every update."
        return "a callback has on_advantages." if self._on_advantages else None

    @property
    def _progress(self) -> float:
        return self.env_steps / (self.config.schedule_steps or self.config.steps)

    def _scheduled(self) -> Rates:
        progress = self._progress
        groups = {name: scheduled(keys, progress) for name, keys in self._own_keys.items()}
        return replace(scheduled(self.config.ppo, progress), groups=groups)

    def _collect(self) -> tuple[dict[str, Episodes], Any, dict[str, Tensor], Tensor]:
        """Returns the episodes, a league's games, each mean's `[sum, count]`, and a fault flag."""
        rollout, episodes, sums = self.collector.collect(), {}, {}
        abandoned = self.collector.abandoned
        games = self.collector.opponents and self.collector.opponents.settle(rollout, abandoned)
        for name, log in self._logs.items():
            reward, live = rollout.outcomes[name].reward, rollout.inputs.groups[name].live
            live = live if abandoned is None else live & ~abandoned[..., None]
            episodes[name] = log.add(
                reward, live, rollout.done, abandoned, rollout.inputs.groups[name].first
            )
            sums[f"return/{name}"], sums[f"episode_length/{name}"] = episodes[name].sums()
            sums[f"step_reward/{name}"] = torch.stack([reward.sum(), live.sum()])
        sums |= reported_sums(self.collector.metrics, rollout.done)
        return episodes, games, sums, any_fault(rollout, self.networks).expand(2)

    def _restarts(self) -> dict[str, Tensor]:
        """The restarts so far, as a `[sum, count]` whose counts add up to 1 over the ranks."""
        restarts = getattr(self._parts.source, "restarts", None)
        if not (restarts and restarts.limit):
            return {}
        pair = [restarts.used, self.ranks.rank == 0]
        return {"env_restarts": torch.tensor(pair, device=self._parts.device)}

    def _read_and_check(
        self, tensors: dict[str, Tensor], sums: dict[str, Tensor]
    ) -> dict[str, Any]:
        """The metrics as numbers, unless the rollout or a loss had a fault."""
        actors = self.learner.actors.items()
        flags = {f"the actor of group {k!r}": actor.optimizer.non_finite for k, actor in actors}
        flags["the critic"] = self.learner.critic.optimizer.non_finite
        if self.learner.owned.optimizer.parameters:
            flags["a callback's parameters"] = self.learner.owned.optimizer.non_finite
        metrics, totals, non_finite = _read(tensors, sums, flags)
        if totals.pop("fault")[0]:
            before = self.env_steps // self.steps_per_update * self.collector.length
            raise name_fault(self.collector.rollout, self.networks, before)
        if culprits := [name for name, flag in non_finite.items() if flag]:
            raise RunError(
                f"The loss or gradient of {' and '.join(culprits)} became NaN or infinite after "
                f"{self.env_steps:,} steps. That step was not taken. Lower ppo.lr, or look for a "
                "division or a logarithm in a model or loss term of your own, which also gets rows "
                "of zeros for absent agents, and any infinity that an observation's Box allows. "
                "A reward or an advantage that a callback has changed can be the cause too."
            )
        metrics["optimizer_steps"] = int(metrics["optimizer_steps"])
        return {name: total / count for name, (total, count) in totals.items() if count} | metrics

    def _agree_on_models(self) -> None:
        """A layer that was added on every rank gets the first weights of rank 0."""
        if self.ranks.size == 1:
            return
        tensors = self.networks.state_dict(keep_vars=True)
        mine = {(k, x.shape, x.requires_grad, x in self._agreed) for k, x in tensors.items()}
        if different := {x[0] for theirs in self.ranks.gather(mine) for x in mine ^ theirs}:
            raise UsageError(
                f"{min(different)} was replaced, added or frozen on some ranks only. Change the "
                "models in the same way, and at the same update, on every rank."
            )
        for x in tensors.values():
            if x not in self._agreed:
                self.ranks.copy_first(x.detach())
        self._agreed = set(tensors.values())

    def _over_ranks(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.ranks.size == 1:
            return sums
        # Environments may report different metrics on different ranks.
        names = list(dict.fromkeys(name for each in self.ranks.gather([*sums]) for name in each))
        nothing = torch.zeros_like(sums["fault"])
        pairs = torch.stack([sums.get(name, nothing).double() for name in names])
        return dict(zip(names, self.ranks.sum(pairs), strict=True))

    def shared_state(self) -> dict[str, Tensor]:
        """The live tensors that are the same on every rank. Copy into them to restore them."""
        parts = {"networks": self.networks.state_dict(), "learner": self.learner.state()}
        return named_leaves(parts | {"league": self.league and self.league.shared_state()})

    @property
    def can_save_episodes(self) -> bool:
        return hasattr(self.env, "state_dict") and hasattr(self.env, "load_state_dict")

    def episode_state(self) -> dict[str, Tensor]:
        """What this rank needs to carry on mid-episode; nothing if its environment has no state."""
        return named_leaves(self._episode_tree()) if self.can_save_episodes else {}

    def load_episode_state(self, tensors: dict[str, Tensor]) -> None:
        tree = with_leaves(self._episode_tree(), tensors)
        self.env.load_state_dict(tree["env"])
        self.generator.set_state(tree["generator"])
        tree_map(Tensor.copy_, self._episode_tree()["carried"], tree["carried"])
        for name, live in self._rewards.live.items():  # as the environment itself had it
            dead = self._death_masking.dead[name] if self._death_masking else torch.zeros_like(live)
            live.copy_(self.collector.view.groups[name].live & ~dead)

    def _episode_tree(self) -> dict[str, Any]:
        return {
            "env": dict(self.env.state_dict()),
            "generator": self.generator.get_state(),
            "carried": {
                "view": self.collector.view,
                "recalls": self.collector.states,
                "critic_memory": self.collector.critic_memory,
                "episodes": {name: log.open for name, log in self._logs.items()},
                "dead": self._death_masking and self._death_masking.dead,
                "league": self.league and self.league.episode_state(),
            },
        }


def _read(*groups: dict[str, Tensor]) -> list[dict[str, Any]]:
    """Dicts of scalars and short vectors as Python numbers, in one transfer from the device."""
    numbers = iter(torch.cat([x.double().flatten() for g in groups for x in g.values()]).tolist())
    return [
        {
            k: [next(numbers) for _ in range(len(x))] if x.ndim else next(numbers)
            for k, x in g.items()
        }
        for g in groups
    ]
