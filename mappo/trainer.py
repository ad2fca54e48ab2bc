"""The trainer: the loop, with a run folder, checkpoints, evaluation and callbacks around it."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from math import isfinite
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import torch

from mappo import restore
from mappo.assembly import assemble, stream_seed
from mappo.callbacks import Callback, Hooks
from mappo.config import Config, parse_overrides
from mappo.errors import MappoWarning, RunError, UsageError
from mappo.evaluation import Match
from mappo.imports import object_name
from mappo.loop import Loop
from mappo.models.networks import Maker, OwnModels
from mappo.policy import Policy
from mappo.ranks import Ranks
from mappo.run import checkpoints, machine, policy_file, signals, video
from mappo.run.checkpoints import Checkpoint, Counters
from mappo.run.folder import CONFIG, RunFolder, find_run, refuse_existing
from mappo.run.progress import ProgressView
from mappo.run.recorder import Recorder
from mappo.run.trust import require_trust
from mappo.trees import tree_map

Callbacks = Callback | Iterable[Callback | Callable[["Trainer", dict[str, float]], None]]


class Trainer:
    """`Trainer(config).train()` returns a `Policy`; `for metrics in trainer` goes update by update.

    `env` makes one environment, in place of `env.id`. `encoder`, `actor` and `critic` are module
    classes, or functions that build a module, in place of the `model.*` keys of those names.
    """

    def __init__(
        self,
        config: Config,
        *,
        env: Callable[..., Any] | None = None,
        encoder: Maker | None = None,
        actor: Maker | None = None,
        critic: Maker | None = None,
        callbacks: Callbacks = (),
    ) -> None:
        if not isinstance(config, Config):
            raise UsageError(f"Trainer takes a Config, such as Config.load({config!r}).")
        refuse_existing(config.run_dir)
        self._build(config, env, OwnModels(encoder, actor, critic), callbacks, None, None)

    @classmethod
    def resume(
        cls,
        run: str | os.PathLike[str],
        *overrides: str,
        env: Callable[..., Any] | None = None,
        encoder: Maker | None = None,
        actor: Maker | None = None,
        critic: Maker | None = None,
        callbacks: Callbacks = (),
        trust: bool = False,
    ) -> "Trainer":
        """Continue a run from its newest whole checkpoint. `"steps=N"` extends it.

        What the run was given in code must be given again. `trust=True` lets a run from someone
        else import the code that its config names.
        """
        path, changes = find_run(Path(run)), parse_overrides(overrides)
        stored, own = Config.load(path / CONFIG), OwnModels(encoder, actor, critic)
        if not trust:
            given = {f"model.{role}": maker for role, maker in vars(own).items()} | {"env.id": env}
            require_trust(path, stored, [*changes, *(k for k, x in given.items() if x is not None)])
        config = restore.resumed_config(stored, changes, path).replace({"run_dir": str(path)})
        trainer = cls.__new__(cls)
        with ExitStack() as undo:
            folder = (
                undo.enter_context(closing(RunFolder(path))) if not Ranks.current().rank else None
            )
            checkpoint, damaged = checkpoints.newest(path)
            trainer._build(config, env, own, callbacks, folder, checkpoint)
            for file in damaged if folder else ():
                file.replace(file.with_suffix(".damaged"))
            undo.pop_all()
        return trainer

    def _build(
        self,
        config: Config,
        env: Callable[..., Any] | None,
        own: OwnModels,
        callbacks: Callbacks,
        folder: RunFolder | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._began = perf_counter()
        self._ranks, self._hooks, self._folder = Ranks.current(), Hooks(callbacks), folder
        self.counters = checkpoint.counters if checkpoint else Counters()
        self._recorder: Recorder | None = None
        self._started = self._stopping = self._closed = False
        with machine.threads(1):  # so that the first weights depend on the seed alone
            self.parts = parts = assemble(config, env, own, self._ranks)
        name = config.name or config.env.id or getattr(env, "__name__", "run")
        self.config: Config = parts.plan.config.replace({"name": re.split(r"[/:\\]", name)[-1]})
        self.networks = parts.networks
        self._code = {
            role: getattr(config.model, role) or object_name(maker)
            for role in ("encoder", "actor")
            if (maker := getattr(parts.own, role)) is not None
        }
        self._policies = {name: self.networks.players[name] for name in self.networks.trained}
        self._description = policy_file.describe(self._policies, self._code)
        fixed = {name: self.networks.players[name] for name in config.fixed}
        self._match = Match(parts.source, parts.plan.spec, fixed, parts.device)
        if config.eval.video:  # find out now, and not at the first evaluation
            with closing(self._match.frames(self.policy, False, 0)) as frames:  # type: ignore[type-var]
                next(frames)

        machine.keep_freed_memory()
        terms = [self._hooks.loss_terms(name) for name in ("actor_loss", "critic_loss")]
        self.loop = Loop(parts, self._ranks, self.counters.env_steps, *terms)
        try:
            for note in restore.start(self.loop, checkpoint, config.init_from):
                warnings.warn(note, MappoWarning, stacklevel=3)
        except BaseException:
            self.loop.env.close()
            raise

    @property
    def env_steps(self) -> int:
        return self.counters.env_steps

    @property
    def finished(self) -> bool:
        return self._stopping or self.env_steps >= self.config.steps

    @property
    def run_dir(self) -> Path:
        """The run folder, which is made when it is first needed."""
        self._start()
        return Path(str(self.config.run_dir))

    @property
    def policy(self) -> Policy:
        """A copy of the actors as they are now."""
        return Policy(deepcopy(self._policies), self._code)

    def train(self, progress: bool = True) -> Policy:
        """Train to the end, with a progress bar unless `progress` is false."""
        with ExitStack() as stack:
            view = None
            if progress and not self._ranks.rank and not self.finished:
                view = stack.enter_context(closing(ProgressView(self.env_steps, self.config.steps)))
            if not self._closed:
                stack.enter_context(self._guard())
            for metrics in self:
                if view:
                    view.show(metrics)
        return self.policy

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Each update's metrics. Leaving the loop early saves, and a new loop carries on."""
        try:
            while not self.finished:
                yield self.step()
        except GeneratorExit:
            self.save()
            raise
        self.close()

    def step(self) -> dict[str, float]:
        """Collect one rollout, update on it, and return the metrics that were logged."""
        if self._closed:
            raise UsageError(
                f"This trainer is closed. Go on with Trainer.resume('{self.run_dir}')."
            )
        with self._guard(), machine.threads(self.parts.plan.threads):
            self._start()
            began, self._began = self._began or perf_counter(), 0.0
            metrics = self.loop.step(lambda rollout: self._hooks.call("on_rollout", self, rollout))
            seconds, before = perf_counter() - began, self.counters
            latest = {
                k: x for k, x in metrics.items() if k.startswith(("return/", "episode_length/"))
            }
            self.counters = now = replace(
                before,
                updates=before.updates + 1,
                env_steps=self.loop.env_steps,
                seconds=before.seconds + seconds,
                returns=before.returns | latest,
            )
            metrics = {"env_steps": now.env_steps, "seconds": now.seconds} | now.returns | metrics
            metrics["steps_per_second"] = self.loop.steps_per_update / seconds
            gif = self._evaluate(metrics, before.env_steps)
            self._hooks.call("on_update", self, metrics)
            self._record(_loggable(metrics), gif)
        if self.finished:
            self._hooks.call("on_end", self)
            self.close()
        return metrics

    def stop(self) -> None:
        """End the run after the current update."""
        self._stopping = True

    def save(self) -> None:
        """Write a checkpoint of the last whole update, and its policy."""
        if self._recorder and not self._closed:
            with signals.deferred():
                self._recorder.save()

    def close(self) -> None:
        """Save, then let go of the environments and the run folder."""
        if self._closed:
            return
        with ExitStack() as stack:
            stack.callback(self.loop.env.close)
            if owned := self._recorder or self._folder:
                stack.callback(owned.close)
            stack.callback(setattr, self, "_closed", True)
            self.save()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Whatever stops the run, its last whole update is saved and is what the trainer holds."""
        with signals.sigterm_raises():
            try:
                yield
            except BaseException:
                if self._recorder and not self._closed:
                    boundary = self._recorder.boundary
                    restore.copy_into(self.loop.shared_state(), boundary.shared, "The last update")
                    self.counters = boundary.counters
                try:
                    self.close()
                except RunError as error:  # it must not hide what stopped the run
                    warnings.warn(str(error), MappoWarning, stacklevel=2)
                raise

    def _start(self) -> None:
        if self._started or self._closed:
            return
        with signals.deferred():
            if not self._ranks.rank:
                folder = self._folder or RunFolder.create(
                    self.config.run_dir, str(self.config.name)
                )
                self._folder = folder
                # Without its folder, training from the stored config starts a new run.
                stored = self.config.replace({"run_dir": None})
                self._recorder = Recorder(folder, stored, self._boundary(gather=False))
            path = self._ranks.gather(self._folder and str(self._folder.path))[0]
            self.config, self._started = self.config.replace({"run_dir": path}), True
        self._hooks.call("on_start", self)

    def _evaluate(self, metrics: dict[str, float], steps_before: int) -> bytes | None:
        """If it is time, add the scores to `metrics`. Returns a video if one is wanted."""
        keys, every = self.config.eval, self.config.eval.every_steps
        due = every and (self.env_steps // every > steps_before // every or self.finished)
        if not due or self._ranks.rank:
            return None
        began, policy = perf_counter(), self.policy
        seed = stream_seed(self.parts.plan.seed, "evaluation")
        for name, score in self._match.scores(policy, keys.episodes, keys.sample, seed).items():
            metrics[f"eval/return/{name}"] = score.mean
            metrics[f"eval/episode_length/{name}"] = score.length
        gif = video.encode(self._match.frames(policy, keys.sample, seed)) if keys.video else None
        metrics.update({"eval/episodes": keys.episodes, "time/eval": perf_counter() - began})
        return gif

    def _record(self, metrics: dict[str, float], gif: bytes | None) -> None:
        recorder = self._recorder
        save = bool(recorder and (recorder.due or "eval/episodes" in metrics))
        if self._ranks.size > 1:  # all ranks save together, and stop together
            votes = self._ranks.sum(
                torch.tensor([save, self._stopping], device=self.parts.device).int()
            )
            save, self._stopping = map(bool, votes.tolist())
        save |= self.finished
        boundary = self._boundary(gather=save)
        if recorder is None:
            return
        prefix = "eval/return/" if self.config.eval.every_steps else "return/"
        scores = [metrics[prefix + name] for name in self._policies if prefix + name in metrics]
        with signals.deferred():
            recorder.add(metrics, gif, boundary)
            if save:
                recorder.save(fmean(scores) if scores else None)
            self.counters = recorder.boundary.counters

    def _boundary(self, gather: bool) -> Checkpoint:
        shared, mine = tree_map(torch.clone, (self.loop.shared_state(), self.loop.episode_state()))
        episodes = [mine] + [{}] * (self._ranks.size - 1)
        if gather and self._ranks.size > 1:
            episodes = self._ranks.gather(tree_map(torch.Tensor.cpu, mine))
        return Checkpoint(
            self.counters, self._description, shared, episodes, self.parts.device.type
        )


def _loggable(metrics: dict[str, Any]) -> dict[str, float]:
    """Plain finite numbers, since JSON has no others."""
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"The metric {name!r} is {value!r}. Log single numbers.") from None
    return {name: value for name, value in numbers.items() if isfinite(value)}
