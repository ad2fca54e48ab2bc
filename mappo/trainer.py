"""The trainer: the loop, with a run folder, checkpoints, evaluation and callbacks around it."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from types import MappingProxyType
from typing import Any

import torch

from mappo.algorithm.rollout import Rollout
from mappo.callbacks import LOSSES, Callback, Hooks, by_name, overrides
from mappo.config import Config
from mappo.config.keys import was_set, without_default_preset
from mappo.errors import MappoWarning, RunError, UsageError
from mappo.models.copies import copied
from mappo.models.networks import Maker, Networks, OwnModels, require_float32
from mappo.models.players import GroupPolicy
from mappo.policy import Policy
from mappo.run import checkpoints, policy_file
from mappo.run.best import BestScore
from mappo.run.checkpoints import Checkpoint, Counters
from mappo.run.device_failure import failure_of
from mappo.run.folder import RunFolder, refuse_existing
from mappo.run.progress import ProgressView
from mappo.run.recorder import Recorder
from mappo.run.resume import Origin, reopen
from mappo.system import signals
from mappo.system.ranks import Ranks
from mappo.system.seeds import stream_seed
from mappo.system.torch_state import GLOBAL_STREAMS, seeded_torch_stream, torch_threads
from mappo.training import makeup, manual_changes, restore
from mappo.training.build import build_parts
from mappo.training.callback_parameters import Owned
from mappo.training.callback_states import CallbackStates, States
from mappo.training.env_history import EnvHistory
from mappo.training.envs import TrainingEnvs
from mappo.training.first_rollout_checks import FirstRolloutChecks
from mappo.training.histograms import Histograms
from mappo.training.loop import Loop
from mappo.training.periodic_evaluation import PeriodicEvaluation
from mappo.training.reused import noticing_reuse
from mappo.training.untrained import UntrainedWeights
from mappo.trees import tree_map

Callbacks = Callback | Iterable[Callback | Callable[["Trainer", dict[str, float]], None]]


class Trainer:
    """Trains one run, and keeps its folder of checkpoints and logs.

    `Trainer(config).train()` trains to the end and returns a `Policy`. `for metrics in trainer`
    goes update by update. In a `with` block, the trainer is closed on the way out.

    `env` is a class or a function that makes the environment, in place of `env.id`. `encoder`,
    `actor` and `critic` are module classes, or functions that build a module, in place of the
    `model.*` keys of those names. `callbacks` is a `Callback`, or a list of callbacks and of
    functions `f(trainer, metrics)`, which run in that order.
    """

    config: Config
    """The run's config, with every `auto` resolved. It is a record, and no way to change a key."""
    networks: Networks
    """The live modules: `players[GROUP].actor` for each group, and `critic`."""
    envs: TrainingEnvs
    """The training environments, with `get_attr`, `set_attr`, `call` and `query`."""
    callbacks: Mapping[str, Any]
    """The callbacks of the config and those given in code, by name. It cannot be changed."""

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
        config = config if env is None else without_default_preset(config)
        with GLOBAL_STREAMS:
            self._build(Origin(config), env, OwnModels(encoder, actor, critic), callbacks)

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
        """Return a trainer that continues the run in the folder `run` from its newest checkpoint.

        `overrides` are `"KEY=VALUE"` words for the keys that a resume may change. For example,
        `"steps=6e6"` sets a new total. The environment, models and callbacks that the run was given
        in code must be given again. `trust=True` lets a run from someone else import the code that
        its config names.
        """
        trainer, words = cls.__new__(cls), (*overrides, "trust=true") if trust else overrides
        with reopen(Path(run), words, Ranks.current()) as origin, GLOBAL_STREAMS:
            trainer._build(origin, env, OwnModels(encoder, actor, critic), callbacks)
        return trainer

    @torch.inference_mode(False)
    def _build(
        self, run: Origin, env: Callable[..., Any] | None, own: OwnModels, callbacks: Callbacks
    ) -> None:
        began, self._ranks = perf_counter(), Ranks.current()
        self._recorder = Recorder(self._ranks, run.folder)
        self._stop_asked = self._stopped = self._save_asked = False
        self._closed = self._interrupted = self._updating = self._iterating = False
        self._last: Checkpoint | None = None  # from which it goes on after Ctrl-C
        self.counters = run.checkpoint.counters if run.checkpoint else Counters()

        named = [name for name, x in run.config.callbacks.items() if x and x.id]
        passed = by_name(callbacks, taken=named)
        given = makeup.given_in_code(run, env, own, passed)
        with torch_threads(1):  # so that the first weights depend on the seed alone
            parts = build_parts(
                run.config, env, own, self._ranks, resumed=run.checkpoint is not None
            )
            self.callbacks = MappingProxyType(parts.build_callbacks() | passed)
        self.parts, self.networks = parts, parts.networks
        self._hooks = Hooks(self.callbacks.values())
        parts.add_value_heads(self._hooks.value_heads, self._ranks)
        name = run.config.name or parts.plan.config.env.id or getattr(env, "__name__", "run")
        self.config = parts.plan.config.replace({"name": re.split(r"[/:\\]", name)[-1]})
        self._makeup = makeup.take_stock(run, self.config, parts, given)
        _warn([*self._makeup.notes, *parts.source.doubts])
        self._checks = FirstRolloutChecks(self.config, parts.plan.spec, parts.source, self._ranks)
        self._best = BestScore(self.config, parts.networks.trained)
        with self._makeup.same_files():
            self._evaluator = PeriodicEvaluation(parts, env)
        if self.config.eval.video or self.config.eval.env.kwargs:
            self._evaluator.check(self.policy)

        edit = partial(self._hooks.call, "on_advantages", self)
        on_advantages = edit if self._hooks.has("on_advantages") else None
        self._resumed_states = run.checkpoint.callbacks if run.checkpoint else []
        self._history = EnvHistory()
        self._history.load(self._own(self._resumed_states), parts.device)
        self.envs = TrainingEnvs(self._reach_envs, self._history)
        self._untrained = UntrainedWeights(self.networks, lambda: self._owned.accounted_for())
        terms, requests = self._hooks.terms(self._untrained.watched), self._history.requests
        self.loop = Loop(parts, self._ranks, self.env_steps, terms, on_advantages, requests)
        with_loss = {
            k: x for k, x in self.callbacks.items() if any(overrides(x, y) for y in LOSSES)
        }
        self._owned = Owned(
            with_loss, self.networks, self.loop.learner.owned.optimizer, self._ranks
        )
        owned = {"(parameters)": self._owned} if with_loss else {}
        self._states = CallbackStates({**self.callbacks, **owned}, parts.device)
        for name, frozen in run.checkpoint.frozen.items() if run.checkpoint else ():
            if not was_set(run.config, f"per_group.{name}.frozen"):
                self.networks.players[name].frozen = frozen
        wanted = self.config.histograms and not self._ranks.rank
        self._histograms = Histograms(self.loop) if wanted else None
        # A checkpoint with changed layers is loaded once `on_start` has changed them again.
        self._postponed = (
            run.checkpoint if run.checkpoint and run.checkpoint.changed_layers else None
        )
        try:
            if self._postponed:
                restore.roll_back(self.loop, self._postponed)
            elif run.checkpoint:
                _warn(restore.resume(self.loop, run.checkpoint))
            else:
                _warn(restore.begin(self.loop))
        except BaseException:
            self.loop.env.close()
            raise
        self._as_built: manual_changes.Models | None = manual_changes.Models.copy_of(
            self.loop
        )  # until the start
        self._script_notes = manual_changes.script_notes(self._makeup.experiment.in_code)
        self._is_new = run.checkpoint is None
        self._warm_up_seconds = perf_counter() - began

    @property
    def env_steps(self) -> int:
        """The environment steps so far, over all ranks and resumes."""
        return self.counters.env_steps

    @property
    def finished(self) -> bool:
        """Whether the run has reached `config.steps`, or was ended by `stop()`."""
        return self._stopped or self.env_steps >= self.config.steps

    @property
    def run_dir(self) -> Path:
        """The run folder. Reading this starts the run: it makes the folder and calls `on_start`."""
        return self._recorder.path or self._start()

    @property
    def policy(self) -> Policy:
        """A copy of the actors as they are now. Further training leaves it as it is."""
        return Policy({k: copied(x) for k, x in self._policies().items()}, self.parts.policy_code)

    def train(self, progress: bool = True) -> Policy:
        """Train to the end, save, and return the policy. `progress=False` hides the bar."""
        shown = progress and not self._ranks.rank and not self.finished
        _warn([] if self.finished else self._script_notes)
        with self._guard(), ProgressView(self.env_steps, self.config.steps, shown) as view:
            while not self.finished:
                view.show(self.step())
            self._finish()
        return self.policy

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Yield each update's metrics. Leaving the loop early saves, and a new loop carries on.

        The trainer stays open for the last pass of the loop, and closes after it.
        """
        with signals.sigterm_raises():  # also while the caller's loop body runs
            try:
                while not self.finished:
                    yield self._step_and_stay_open()
            except GeneratorExit:
                if self.finished:
                    self._finish()
                self._save()
                raise
            self._finish()

    def step(self) -> dict[str, float]:
        """Collect one rollout, update on it, and return the metrics that were logged.

        The step that finishes the run also saves it, calls `on_end` and closes the trainer.
        """
        with self._guard(), torch_threads(self.parts.plan.threads), torch.inference_mode(False):
            require_float32()
            self._start()
            if not self.env_steps and self._note_model_changes():
                self.save()  # or a run that is killed early would start over without them
            began, before, gif, self._updating = perf_counter(), self.env_steps, None, True
            metrics = self.loop.step(self._on_rollout, flags := self._model_changes())
            self._note_by_hand(
                manual_changes.entries({key: metrics.pop(key) for key in flags}, before)
            )
            _warn(self._checks.watch(self.loop.collector.rollout))
            metrics = self._count(metrics, perf_counter() - began)
            if self._evaluator.due(before, self.env_steps, self.finished) and not self._ranks.rank:
                scores, gif = self._evaluator.evaluate(self.policy)
                metrics |= scores
            self._hooks.call("on_update", self, metrics)
            _warn(self._untrained.after_update())
            self._record(metrics, gif)
            self._updating = False
            if self._states.problem:  # the weights are saved on the way out
                raise self._states.problem
            if self.finished and not self._iterating:
                self._finish()
        return metrics

    def stop(self) -> None:
        """End the run after the current update. It then counts as finished in sweeps and reports.

        With several ranks, it is enough that one of them calls this.
        """
        self._stop_asked = True
        self._stopped |= self._ranks.size == 1

    def save(self) -> None:
        """Write a checkpoint and the policy.

        Between updates they hold the run as it is now, with any weights that you have changed by
        hand. From `on_update`, they are written once all callbacks have returned.
        """
        if self._last and not (self._closed or self._updating):
            self._require_device()
            self._note_model_changes()
            last, now = self._recorder.boundary, self._boundary(gather=False)
            if self._ranks.size > 1:  # the other ranks may not be saving, so they cannot be asked
                now = replace(now, episodes=last.episodes, callbacks=last.callbacks)
            self._recorder.boundary = self._last = now
        self._save()

    def close(self) -> None:
        """Save the last update, and let go of the environments and the run folder.

        To keep what you have changed by hand since that update, call `save()` first.
        """
        self._interrupted = False
        if not self._closed:
            self._require_device()
            self._closed = True
            with closing(self.loop.env), closing(self._evaluator), closing(self._recorder):
                self._recorder.save()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> Path:
        """Open the run folder, unless that has been done."""
        path = self._recorder.path
        if path and self._last and self._interrupted:
            self._go_on(path, self._last)
        if self._closed:
            advice = f"Go on with Trainer.resume({str(path)!r})." if path else "Make a new one."
            raise UsageError(f"This trainer is closed. {advice}")
        if path is None:
            states = self._resumed_states  # a callback may have none to give before `on_start`
            changed = self._note_model_changes() or self._history.changes
            path = self._open(self._postponed or self._boundary(gather=True, states=states))
            self._as_built = None
            if changed and self._is_new:  # or one that is killed early would start over unchanged
                self._recorder.save()
            self.config = self.config.replace({"run_dir": str(path)})
            seed = stream_seed(self.parts.plan.seed, "callbacks", 1)
            with (
                noticing_reuse(self.callbacks, self._is_new),
                self._states.around_start(self._own(states)),
                seeded_torch_stream(seed),
            ):
                self._hooks.call("on_start", self)
            self._owned.adopt()
            if self._postponed:
                _warn(restore.resume(self.loop, self._postponed))
            self._postponed, self._last = None, self._boundary(gather=False)
        return path

    def _step_and_stay_open(self) -> dict[str, float]:
        self._iterating = True
        try:
            return self.step()
        finally:
            self._iterating = False

    def _model_changes(self) -> dict[str, torch.Tensor]:
        """What the script has done to the networks since the trainer last left them."""
        left = self._last or self._as_built
        return manual_changes.model_changes(self.loop, left) if left else {}

    def _note_model_changes(self) -> bool:
        self._note_by_hand(changes := manual_changes.entries(self._model_changes(), self.env_steps))
        return bool(changes)

    def _note_by_hand(self, entries: dict[str, str]) -> None:
        """So that a report tells this run from one that was left alone."""
        if not entries.items() <= self._makeup.experiment.in_code.items():
            self._makeup = self._makeup.with_in_code(entries)
            self._recorder.note_in_code(self._makeup.experiment.in_code)

    def _save(self) -> None:
        """Write the last whole update, or the present one once it is whole."""
        if self._closed:
            return
        self._start()
        if self._recorder.boundary.counters.updates < self.counters.updates:
            self._save_asked = True
        else:
            self._require_device()
            self._recorder.save()

    def _on_rollout(self, rollout: Rollout) -> None:
        self._hooks.call("on_rollout", self, rollout)
        self._owned.adopt()

    def _open(self, boundary: Checkpoint) -> Path:
        return self._recorder.open(
            self.config, partial(self._makeup.entries, self.config), boundary
        )

    def _go_on(self, path: Path, boundary: Checkpoint) -> None:
        """Open again what Ctrl-C has closed. The models and the callbacks are the same objects."""
        with ExitStack() as undo:
            folder = undo.enter_context(closing(RunFolder(path)))
            if checkpoints.saved_steps(path) > self.env_steps:
                return  # another trainer has taken the run further, so this one stays closed
            self._history.load(self._own(boundary.callbacks), self.parts.device)
            self.loop.reopen(self.env_steps)
            undo.callback(self.loop.env.close)
            restore.roll_back(self.loop, boundary)
            _warn(restore.resume_episodes(self.loop, boundary))
            self._states.load(self._own(boundary.callbacks))
            self._recorder = Recorder(self._ranks, folder)
            self._open(boundary)
            self._closed = self._interrupted = self._updating = False
            undo.pop_all()

    @contextmanager
    def _reach_envs(self) -> Iterator[Any]:
        """A change between two updates belongs to the checkpoint of the first."""
        if self._closed:
            self._start()  # which opens what Ctrl-C has closed, or else refuses
        before = self._history.changes
        with self.loop.env_streams():
            yield self.loop.env
        in_callback = self._updating or not (self._last or self._as_built)
        if in_callback or self._history.changes == before:
            return
        if not self.finished:
            request, in_code = self._history.requests[-1], self._makeup.experiment.in_code
            self._note_by_hand(manual_changes.env_change(request, self.env_steps, in_code))
        if self._last and self._ranks.size == 1:
            states = self._own(self._last.callbacks) | self._history.state()
            episodes = tree_map(torch.clone, self.loop.episode_state())
            self._last = replace(self._last, episodes=[episodes], callbacks=[states])
            self._recorder.boundary = self._last

    def _own(self, states: list[States]) -> States:
        """This rank's, or those of rank 0 if the checkpoint has none for it."""
        return states[self._ranks.rank if self._ranks.rank < len(states) else 0] if states else {}

    def _require_device(self) -> None:
        """If the device has failed for good, close without saving and say what is lost."""
        if failure := failure_of(self.parts.device):
            self._closed = True
            with closing(self._recorder), suppress(RuntimeError), closing(self._evaluator):
                self.loop.env.close()  # a task may use the device
            raise self._recorder.loss(failure)

    def _policies(self) -> dict[str, GroupPolicy]:
        return {name: self.networks.players[name] for name in self.networks.trained}

    def _count(self, metrics: dict[str, float], seconds: float) -> dict[str, float]:
        """Move the counters on by one update, and add them to its metrics."""
        now = self.counters.after(metrics, self.loop.env_steps, seconds + self._warm_up_seconds)
        self.counters, self._warm_up_seconds = now, 0.0
        metrics["steps_per_second"] = self.loop.steps_per_update / seconds
        return {"env_steps": now.env_steps, "seconds": now.seconds} | now.returns | metrics

    def _record(self, metrics: dict[str, float], gif: bytes | None) -> None:
        """Log the update, which makes it the one that a failure falls back to."""
        save = self._save_asked or self._recorder.due or "eval/episodes" in metrics
        save, self._stopped = self._ranks.any([save, self._stop_asked])
        save, self._save_asked = save or self.finished, False
        boundary = self._boundary(gather=save)
        histograms = self._histograms.latest() if self._histograms else None
        with signals.deferred():
            self._recorder.add(metrics, gif, boundary, self._best.of(metrics, save), histograms)
            self.counters, self._last = self._recorder.boundary.counters, self._recorder.boundary
            if save:
                self._recorder.save()
        if self.counters.best is None and not self._ranks.rank:
            self._best.warn_if_overdue(metrics, self.finished)

    def _boundary(self, gather: bool, states: list[States] | None = None) -> Checkpoint:
        """A copy of the run's state. Other ranks' episodes and callbacks need all to `gather`."""
        description = policy_file.describe(self._policies(), self.parts.policy_code)
        boundary = restore.snapshot(self.loop, self.counters, description, gather)
        if states is None:
            states = [own := self._states.copy() | self._history.state()]
            if gather and self._ranks.size > 1:
                states = self._ranks.gather({k: x and x.on_cpu() for k, x in own.items()})
        elif self._ranks.size == 1 and self._history.requests:
            states = [self._own(states) | self._history.state()]
        return replace(boundary, experiment=self._makeup.experiment, callbacks=states)

    def _finish(self) -> None:
        if not self._closed:
            with self._guard():
                self._save()
                if self._stopped:
                    self._recorder.note_stop()
                self._hooks.call("on_end", self)
                self.close()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Whatever stops the run, its last whole update is saved and is what the trainer holds."""
        with signals.sigterm_raises():
            try:
                yield
            except BaseException as cause:
                with signals.deferred():
                    try:
                        if not self._closed:
                            self._fall_back()
                            alone = self._ranks.size == 1
                            self._interrupted = isinstance(cause, KeyboardInterrupt) and alone
                    except RunError as error:  # it must not hide what stopped the run
                        warnings.warn(str(error), MappoWarning, stacklevel=2)
                raise

    def _fall_back(self) -> None:
        """Go back to the last whole update, and close."""
        with closing(self):
            if self._recorder.path:
                self.counters = self._recorder.boundary.counters
                self._require_device()
                restore.roll_back(self.loop, self._recorder.boundary)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, MappoWarning, stacklevel=5)
