"""The trainer: a run's life, from its first rollout to its last checkpoint."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from mappo.algorithm.rollout import Rollout
from mappo.callbacks import Callback
from mappo.config import Config
from mappo.config.keys import revised, without_default_preset
from mappo.errors import RunError, UsageError, warn
from mappo.models.networks import Maker, Networks, OwnModels, require_float32
from mappo.policy import Policy
from mappo.run.checkpoints import Counters
from mappo.run.device_failure import failure_of
from mappo.run.folder import refuse_existing
from mappo.run.progress import ProgressView
from mappo.run.recorder import Recorder
from mappo.run.resume import Origin, reopen
from mappo.system import signals
from mappo.system.global_streams import seeded_streams
from mappo.system.ranks import Ranks
from mappo.system.seeds import stream_seed
from mappo.system.torch_state import torch_threads
from mappo.training import manual_changes
from mappo.training.assembly import assemble, policy_of
from mappo.training.envs import TrainingEnvs
from mappo.training.reused import noticing_reuse
from mappo.training.state import Parts

Callbacks = Callback | Iterable[Callback | Callable[["Trainer", dict[str, float]], None]]


class Phase(Enum):
    BUILT = auto()  # ready to start, or to go on after Ctrl-C
    RUNNING = auto()  # its folder, logs and environments are open
    CLOSED = auto()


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
        in code must be given again. `trust=True` lets a run from someone else choose code, paths
        and attributes.
        """
        trainer, words = cls.__new__(cls), (*overrides, "trust=true") if trust else overrides
        with reopen(Path(run), words, Ranks.current()) as origin:
            trainer._build(origin, env, OwnModels(encoder, actor, critic), callbacks)
        return trainer

    def train(self, progress: bool = True) -> Policy:
        """Train to the end, save, and return the policy. `progress=False` hides the bar."""
        shown = progress and not self.loop.ranks.rank and not self.finished
        with self._guard(), ProgressView(self.env_steps, self.config.steps, shown) as view:
            if not self.finished:
                warn(manual_changes.script_notes(self._origin.in_code))
                self._take_over()
            while not self.finished:
                view.show(self._update())
            self._finish()
        return self.policy

    def step(self) -> dict[str, float]:
        """Collect one rollout, update on it, and return the metrics that were logged.

        The step that finishes the run also saves it, calls `on_end` and closes the trainer.
        """
        metrics = self._step()
        if self.finished:
            self._finish()
        return metrics

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Yield each update's metrics. Leaving the loop early saves, and a new loop carries on.

        The trainer stays open for the last pass of the loop, and closes after it.
        """
        with signals.sigterm_raises():  # also while the caller's loop body runs
            try:
                while not self.finished:
                    yield self._step()
            except GeneratorExit:
                self._finish() if self.finished else self._save()
                raise
            self._finish()

    def stop(self) -> None:
        """End the run after the current update. It then counts as finished in sweeps and reports.

        With several ranks, it is enough that one of them calls this.
        """
        self._asked.add("stop")
        self._stopped |= self.loop.ranks.size == 1

    def save(self) -> None:
        """Write a checkpoint and the policy.

        Between updates they hold the run as it is now, with any weights that you have changed by
        hand. From a callback, they are written once the update is whole.
        """
        if self._state.changing:
            self._asked.add("save")
        elif self._phase is not Phase.CLOSED:
            self._require_device()
            self._take_over()
            self._state.commit_alone()
            self._save()

    def close(self) -> None:
        """Save the last update, and let go of the environments and the run folder.

        To keep what you have changed by hand since that update, call `save()` first.
        """
        self._shut(Phase.CLOSED)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def counters(self) -> Counters:
        """The `updates`, `env_steps` and `seconds` so far, and the `best` score."""
        return self._state.counters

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
        return policy_of(self.parts)

    # A run's life. `_start` opens it, `_update` moves it on, and `_finish` or `_guard` ends it.

    def _build(
        self, origin: Origin, env: Callable[..., Any] | None, own: OwnModels, callbacks: Callbacks
    ) -> None:
        run = assemble(self, origin, env, own, callbacks)
        self.config, self.callbacks = run.config, run.callbacks
        self.parts, self.networks, self.loop = run.parts, run.parts.networks, run.loop
        self.envs = TrainingEnvs(self._reach_envs, run.state.env_calls)
        self._hooks, self._state, self._monitors = run.hooks, run.state, run.monitors
        self._recorder = Recorder(run.loop.ranks, origin.folder)
        self._origin, self._phase = origin, Phase.BUILT
        self._asked: set[str] = set()  # "save" and "stop", until all ranks have heard
        self._stopped = False

    def _start(self) -> Path:
        """Open the run, unless it is running. Returns its folder."""
        if self._phase is Phase.BUILT:
            self._go_on() if self._recorder.was_opened else self._begin()
        path = self._recorder.path
        if self._phase is Phase.CLOSED or path is None:
            advice = f"Go on with Trainer.resume({str(path)!r})." if path else "Make a new one."
            raise UsageError(f"This trainer is closed. {advice}")
        return path

    def _begin(self) -> None:
        state, resumed = self._state, self._origin.checkpoint
        changed = self._note(manual_changes.model_changes(self.loop, state.last))
        self._recorder.open(self.config, state.description.entries, self.counters)
        self.config = revised(self.config, {"run_dir": str(self._recorder.path)})
        self._phase, self._origin = Phase.RUNNING, replace(self._origin, checkpoint=None)
        if resumed:
            state.last = resumed  # which is whole, whatever becomes of `on_start`
        elif changed or state.env_calls.changes:  # or an early kill would lose them
            state.commit_alone()
            self._save()
        seed = stream_seed(self.parts.plan.seed, "callbacks", 1)
        with (
            state.starting(resumed),
            seeded_streams(seed, self.parts.device),
            noticing_reuse(self.callbacks, new_run=not resumed),
        ):
            self._hooks.call("on_start", self)

    def _update(self) -> dict[str, float]:
        loop, state = self.loop, self._state
        seed = stream_seed(self.parts.plan.seed, "updates", loop.ranks.rank, self.env_steps)
        with (
            state.change(),
            seeded_streams(seed, self.parts.device),
            torch_threads(self.parts.plan.threads),
            torch.inference_mode(False),
        ):
            require_float32()
            began = perf_counter()
            metrics = loop.step(self._on_rollout)
            metrics = state.count(metrics, perf_counter() - began)
            scores, video = self._monitors.after_update(lambda: self.policy, self.finished)
            self._hooks.call("on_update", self, metrics := metrics | scores)
            self._record(metrics, video)
        return metrics

    def _record(self, metrics: dict[str, float], video: bytes | None) -> None:
        """Log the update, which makes it the one that a failure falls back to."""
        state, monitors = self._state, self._monitors
        save = "save" in self._asked or self._recorder.due or "eval/episodes" in metrics
        save, self._stopped = self.loop.ranks.any([save, "stop" in self._asked])
        save = save or self.finished
        self._asked.discard("save")
        score = monitors.best.of(metrics, save)
        if best := score is not None and (
            self.counters.best is None or score >= self.counters.best
        ):
            state.counters = replace(self.counters, best=score)
        (checkpoint, problem), histograms = state.capture(gather=save), monitors.histograms()
        with signals.deferred():
            self._recorder.log(metrics, video, histograms)
            state.last = checkpoint
            if best:
                self._recorder.keep_as_best(checkpoint)
            if save:
                self._recorder.save(checkpoint)
        if problem:  # the weights are saved on the way out
            raise problem
        monitors.after_record(metrics, self.counters, self.finished)

    def _finish(self) -> None:
        if self._phase is not Phase.CLOSED:
            with self._guard():
                self._start()
                self._save()
                if self._stopped:
                    self._recorder.note(stopped_at=self.env_steps)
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
                        self._fall_back(isinstance(cause, KeyboardInterrupt))
                    except RunError as error:  # it must not hide what stopped the run
                        warn([str(error)])
                raise

    def _fall_back(self, interrupted: bool) -> None:
        """After Ctrl-C, a single rank can go on. After anything else the trainer is closed."""
        if self._phase is not Phase.RUNNING:
            return None if interrupted else self.close()
        can_go_on = interrupted and self.loop.ranks.size == 1 and self._state.started
        self._state.counters = self._state.last.counters
        try:
            self._require_device()
            parts = ~Parts.EPISODES if can_go_on else Parts.NETWORKS
            self._state.restore(self._state.last, parts, strict=False)
        finally:
            self._shut(Phase.BUILT if can_go_on else Phase.CLOSED)

    def _go_on(self) -> None:
        """Open again what Ctrl-C has closed. The models and the callbacks are the same objects."""
        with ExitStack() as undo:
            undo.callback(self._recorder.pause)
            if not self._recorder.take_back(self.env_steps):
                return self.close()
            self.loop.reopen(self.env_steps)
            undo.callback(self.loop.env.close)
            self._state.restore(self._state.last, Parts.EPISODES, strict=True)
            self._recorder.open(self.config, self._state.description.entries, self.counters)
            self._phase = Phase.RUNNING
            undo.pop_all()

    def _shut(self, phase: Phase) -> None:
        """Save, and let go of all that is open."""
        if self._phase is Phase.BUILT and self._recorder.was_opened:  # Ctrl-C has done most of it
            self._phase = phase
            self._recorder.close()
        elif self._phase is not Phase.CLOSED:
            self._require_device()
            self._phase = phase
            with ExitStack() as stack:
                stack.callback(self.loop.env.close)
                stack.callback(self._monitors.close)
                stack.callback(
                    self._recorder.close if phase is Phase.CLOSED else self._recorder.pause
                )
                self._recorder.save(self._state.last)

    def _require_device(self) -> None:
        """If the device has failed for good, close without saving and say what is lost."""
        if failure := failure_of(self.parts.device):
            self._phase = Phase.CLOSED
            with closing(self._recorder), suppress(RuntimeError), closing(self._monitors):
                self.loop.env.close()  # a task may use the device
            raise self._recorder.loss(failure, self._state.last.counters.env_steps)

    def _save(self) -> None:
        if self._phase is Phase.RUNNING:
            self._require_device()
            self._recorder.save(self._state.last)

    def _step(self) -> dict[str, float]:
        with self._guard():
            self._take_over()
            return self._update()

    def _on_rollout(self, rollout: Rollout) -> None:
        self._hooks.call("on_rollout", self, rollout)
        self._state.parameters.adopt()

    # What the script does between updates is recorded, so that a report sets the run apart.

    def _take_over(self) -> None:
        """Start the run, or take it back from the script."""
        first = not self._recorder.was_opened
        self._start()
        if not first and self._note(manual_changes.model_changes(self.loop, self._state.last)):
            self._state.commit_alone()
            if not self.env_steps:  # or an early kill would start over without the change
                self._save()

    @contextmanager
    def _reach_envs(self) -> Iterator[Any]:
        if self._phase is Phase.CLOSED or self._recorder.was_opened:
            self._start()  # which opens what Ctrl-C has closed, or else refuses
        state, before = self._state, self._state.env_calls.changes
        with self.loop.env_streams():
            yield self.loop.env
        if state.env_calls.changes != before and not state.changing:
            request, in_code = state.env_calls.requests[-1], state.description.identity.in_code
            if not self.finished:
                self._note(manual_changes.env_change(request, self.env_steps, in_code))
            state.commit_env_calls()

    def _note(self, changes: dict[str, str]) -> bool:
        description = self._state.description
        if not changes.items() <= description.identity.in_code.items():
            description.add_in_code(changes)
            self._recorder.note(in_code=description.identity.in_code)
        return bool(changes)
