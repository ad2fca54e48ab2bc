"""The training loop with nothing around it: collect, check, update, count."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from mappo.adapters.wrappers import TerminalTimeLimits, regrouped
from mappo.algorithm.collector import Collector
from mappo.algorithm.episodes import EpisodeLog, Episodes
from mappo.algorithm.faults import any_fault, name_fault
from mappo.algorithm.learner import Learner
from mappo.algorithm.minibatches import Chunking
from mappo.algorithm.passes import ActorPass, CriticPass
from mappo.algorithm.rollout import Entries, Rollout
from mappo.algorithm.schedules import Rates, scheduled
from mappo.algorithm.teams import DeathMasking, Teams
from mappo.errors import RunError
from mappo.replay.graphs import CudaRecorder, Replayed, warn_eager
from mappo.system.ranks import ALONE, Ranks
from mappo.training.build import RunParts, stream_seed
from mappo.trees import named_leaves, tree_map, with_leaves


class Loop:
    def __init__(
        self,
        parts: RunParts,
        ranks: Ranks = ALONE,
        env_steps: int = 0,
        actor_terms: Sequence[Callable[[ActorPass], Tensor]] = (),
        critic_terms: Sequence[Callable[[CriticPass], Tensor]] = (),
    ) -> None:
        plan, device = parts.plan, parts.device
        config, self.networks, self.ranks = plan.config, parts.networks, ranks
        self.config, self.env_steps = config, env_steps
        self.steps_per_update = plan.envs * plan.length * ranks.size
        tf32 = config.precision != "float32" if device.type == "cuda" else None
        if config.precision == "bfloat16":
            self.networks.use_bfloat16()
        taped = config.cpu_tapes and device.type == "cpu" and config.precision != "bfloat16"
        teams = Teams(plan.spec, config.env.teams, device) if config.env.reward == "team" else None

        self.env: Any = parts.source.open(
            plan.envs, plan.workers, state=self.networks.state is not None
        )
        try:
            env = regrouped(self.env, plan.spec, device)
            self._death_masking = DeathMasking(env) if teams else None
            env = self._death_masking or env
            if config.env.time_limit == "terminal":
                env = TerminalTimeLimits(env)
            # With the step in the seeds, a run that must restart its episodes gets new ones.
            view = env.reset(stream_seed(plan.seed, "environment", ranks.rank, env_steps))
            self.generator = torch.Generator(device)
            self.generator.manual_seed(stream_seed(plan.seed, "sampling", ranks.rank, env_steps))
            self.collector = Collector(
                env,
                view,
                self.networks,
                self.generator,
                plan.length,
                config.model.chunk,
                plan.block_steps,
                keep_outputs=config.ppo.kl_penalty > 0,
                tf32=tf32,
                taped=taped,
            )
        except BaseException:
            self.env.close()
            raise
        chunk = self.collector.rollout.chunk
        chunking = Chunking(plan.length, plan.envs, chunk, config.ppo.minibatches, plan.block_steps)
        self.learner = Learner(
            self.networks,
            config.ppo,
            chunking,
            self.generator,
            teams,
            ranks,
            actor_terms,
            critic_terms,
            tf32,
            plan.threads if taped else 0,
        )
        groups = plan.spec.groups
        self._logs = {k: EpisodeLog(plan.envs, len(g.agents), device) for k, g in groups.items()}
        self.episodes: dict[str, Episodes] = {}  # those that the latest rollout touched
        self._rates = Rates(*torch.zeros(3, device=device))  # a graph can only read tensors
        self._entries = Entries(self.collector.rollout)
        self._count = self.collector.tapes(self._count_episodes)
        self._collect: Callable[[], Any] = self._collect_and_count
        self._update: Callable[[], Any] = lambda: self.learner.update(
            self.collector.rollout, self._rates
        )
        if config.cuda_graphs and device.type == "cuda":
            self.replay_graphs(CudaRecorder(device))

    def prime(self) -> None:
        """Take statistics from the first observations, which may be far from unit scale."""
        view, players = self.collector.view, self.collector.players
        groups = {name: player.preprocess(view.groups[name]) for name, player in players.items()}
        self.networks.learn_statistics(self.networks.critic_inputs(view, groups), self.ranks)

    def step(self, on_rollout: Callable[[Rollout], None] | None = None) -> dict[str, float]:
        """One rollout and one update. Returns their metrics, which is all that the host reads."""
        started, rollout = perf_counter(), self.collector.rollout
        self.episodes, sums, fault = self._collect()
        sums = self._over_ranks(sums | {"fault": fault})
        if on_rollout:
            on_rollout(rollout)
            self._entries.put_back()
        if rollout.done.is_cuda:
            torch.cuda.synchronize(rollout.done.device)  # for the time per phase
        collected = perf_counter()

        horizon = self.config.schedule_steps or self.config.steps
        rates = scheduled(self.config.ppo, self.env_steps / horizon)
        tree_map(Tensor.fill_, self._rates, rates)
        tensors = self._update()
        actors = self.learner.actors.items()
        flags = {f"the actor of group {k!r}": actor.optimizer.diverged for k, actor in actors}
        flags["the critic"] = self.learner.critic.optimizer.diverged
        metrics, totals, diverged = _read(tensors, sums, flags)
        if totals.pop("fault")[0]:
            before = self.env_steps // self.steps_per_update * self.collector.length
            raise name_fault(rollout, self.networks, before)
        if culprits := [name for name, flag in diverged.items() if flag]:
            raise RunError(
                f"The loss or gradient of {' and '.join(culprits)} became NaN or infinite after "
                f"{self.env_steps:,} steps. That step was not taken. Lower ppo.lr, or look for a "
                "division or a logarithm in a model or loss term of your own, which also gets rows "
                "of zeros for absent agents."
            )
        self.env_steps += self.steps_per_update
        metrics["optimizer_steps"] = int(metrics["optimizer_steps"])
        metrics |= {"lr": rates.lr, "entropy_weight": rates.entropy}
        metrics |= {"time/collect": collected - started, "time/update": perf_counter() - collected}
        return {name: total / count for name, (total, count) in totals.items() if count} | metrics

    def replay_graphs(self, recorder: CudaRecorder) -> None:
        """From here on, capture and replay what can be."""
        generators = [self.generator]
        if hasattr(self.env, "clock") and hasattr(self.env, "generator"):
            both = [*generators, self.env.generator]
            self._collect = Replayed("The rollout", self._collect, both, recorder, self.env)
        else:
            warn_eager("The rollout", "that needs a tensor task with a `clock` and a `generator`.")
        terms = self.learner.has_terms  # a replay skips their Python
        if self.config.ppo.target_kl is not None or self.ranks.size > 1 or terms:
            warn_eager("The update", "it has a KL stop, several ranks, or a loss term of yours.")
            return
        self._update = Replayed("The update", self._update, generators, recorder)

    def _collect_and_count(self) -> tuple[dict[str, Episodes], dict[str, Tensor], Tensor]:
        """Collect. Returns the episodes, a `[sum, count]` for each mean, and the fault flag."""
        self.collector.collect()
        episodes, sums, fault = self._count()
        return episodes, sums | {f"info/{k}": x for k, x in self.collector.metrics.items()}, fault

    def _count_episodes(self) -> tuple[dict[str, Episodes], dict[str, Tensor], Tensor]:
        rollout, episodes, sums = self.collector.rollout, {}, {}
        for name, log in self._logs.items():
            reward, live = rollout.outcomes[name].reward, rollout.inputs.groups[name].live
            episodes[name] = log.add(reward, live, rollout.done)
            sums[f"return/{name}"], sums[f"episode_length/{name}"] = episodes[name].sums()
            sums[f"step_reward/{name}"] = torch.stack([reward.sum(), live.sum()])
        return episodes, sums, any_fault(rollout, self.networks).expand(2)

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
        return named_leaves(
            {"networks": self.networks.state_dict(), "learner": self.learner.state()}
        )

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

    def _episode_tree(self) -> dict[str, Any]:
        return {
            "env": dict(self.env.state_dict()),
            "generator": self.generator.get_state(),
            "carried": {
                "view": self.collector.view,
                "recalls": self.collector.recalls,
                "critic_memory": self.collector.critic_memory,
                "episodes": {name: log.open for name, log in self._logs.items()},
                "dead": self._death_masking and self._death_masking.dead,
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
