"""When a run is open, when it is saved, and what is left of it after a failure or Ctrl-C."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from mappo.config import Config
from mappo.errors import RunError, UsageError, warn
from mappo.run.checkpoints import Checkpoint
from mappo.run.device_failure import failure_of
from mappo.run.policy_file import Mode
from mappo.run.recorder import Recorder
from mappo.run.resume import Origin
from mappo.system import signals
from mappo.training import manual_changes
from mappo.training.loop import Loop
from mappo.training.monitors import Monitors
from mappo.training.state import Parts, TrainState

TAKEN_BACK = (
    "This script changed the networks when it began the run, so its change of them now is taken "
    "back. If it is another change, give it another run_dir."
)


class Phase(Enum):
    BUILT = auto()  # ready to start, or to go on after Ctrl-C
    RUNNING = auto()  # its folder, logs and environments are open
    CLOSED = auto()


class Lifecycle:
    def __init__(
        self,
        config: Config,
        loop: Loop,
        state: TrainState,
        monitors: Monitors,
        recorder: Recorder,
        origin: Origin,
    ) -> None:
        self.phase, self.recorder, self.on_close = Phase.BUILT, recorder, ExitStack()
        self._config, self._loop, self._state, self._monitors = config, loop, state, monitors
        self._asked: set[str] = set()  # "save" and "stop", until the other ranks have heard
        self._stopped, self._signal = origin.was_stopped, signals.Postponement()
        # A program that is run again also repeats what it did to the run before its first update.
        self._repeats_from = origin.checkpoint if origin.continued else None
        self._inferred = origin.run if origin.inferred else None
        self.is_over = origin.is_over  # then the run is only there to be read

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be opened for the first time."""
        return self.phase is Phase.BUILT and not self.recorder.was_opened

    @property
    def finished(self) -> bool:
        return self._ended_early or self._state.counters.env_steps >= self._config.steps

    def open(self) -> Path:
        """Open its folder, unless it is running."""
        if self.is_new:
            self._open_first()
        elif self.phase is Phase.BUILT:
            self._open_again()
        path = self.recorder.path
        if self.phase is Phase.CLOSED or path is None:
            advice = f"Go on with Trainer.resume({str(path)!r})." if path else "Make a new one."
            raise UsageError(f"This trainer is closed. {advice}")
        return path

    def record(self, metrics: dict[str, float], video: bytes | None) -> None:
        """Log an update, which makes it the one that a failure falls back to."""
        state, monitors = self._state, self._monitors
        save = "save" in self._asked or self.recorder.due or "eval/episodes" in metrics
        flags = [save, "stop" in self._asked, self._signal.caught is not None]
        save, self._stopped, signalled = self._loop.ranks.any(flags)
        save, self._repeats_from = save or self.finished or signalled, None
        self._asked.discard("save")
        score, best = monitors.best.of(metrics), state.counters.best
        is_best = score is not None and (best is None or score >= best)
        if is_best:
            state.counters = replace(state.counters, best=score)
        checkpoint, problem = state.capture(gather=save)
        earner = monitors.best.earner(state.last, checkpoint, self._loop.curves.played_at)
        histograms = monitors.histograms()
        with signals.deferred():
            self.recorder.log(metrics, video, histograms)
            state.last = checkpoint
            if is_best:
                self.recorder.keep_as_best(
                    replace(earner, counters=replace(earner.counters, best=score))
                )
            if save:
                self.recorder.save(checkpoint)
        if problem:  # the weights are saved on the way out
            raise problem
        if signalled:
            raise signals.Terminated(self._signal.caught)
        monitors.after_record(metrics, state.counters, self.finished)

    def ask_to_stop(self) -> None:
        self._asked.add("stop")
        self._stopped |= self._loop.ranks.size == 1

    def ask_to_save(self) -> None:
        """Once the update that is under way is whole."""
        self._asked.add("save")

    def save(self) -> None:
        """Write the last whole update."""
        if self.phase is Phase.RUNNING:
            self.require_device()
            self.recorder.save(self._state.last)

    def save_as_finished(self) -> None:
        self.save()
        if self._ended_early:
            self.recorder.note(stopped_at=self._state.counters.env_steps)

    def save_in_mode(self, mode: Mode) -> None:
        """Write the last update again if its policy turns out to play better another way."""
        last = self._state.last
        if last.policy["mode"] != mode:
            self._state.last = replace(last, policy=last.policy | {"mode": mode})
            self.save()

    def note_end(self) -> None:
        """From here on, the command that began the run leaves it as it is."""
        self.recorder.note(ended_at=self._state.counters.env_steps)

    def note_script(self) -> None:
        """The script takes part in the run, with a state of its own that no checkpoint holds.

        A job that is started again then continues the run only if the script names its folder.
        """
        description = self._state.description
        if self.phase is Phase.CLOSED or not description.job or description.job.scripted:
            return
        if self._inferred and self._repeats_from and self._state.counters.env_steps:
            self.close()
            raise UsageError(
                f"This job was started again, and found {self._inferred}, which an equal command "
                "trained with train() alone. This script changes its run or steps through it, so "
                "it means another. Give each run a run_dir, or give Trainer continue_run=False."
            )
        description.job = replace(description.job, scripted=True)
        if path := self.recorder.path:
            self.recorder.note(**description.job.entry(path))

    def close(self) -> None:
        if self.phase is Phase.BUILT and self.recorder.was_opened:  # Ctrl-C has done the rest
            self._enter(Phase.CLOSED)
            self.recorder.close()
        elif self.phase is not Phase.CLOSED:
            self._release(Phase.CLOSED)

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Several ranks first try to finish their update, since only together can they save all."""
        several = self._loop.ranks.size > 1
        with signals.sigterm_raises(), self._signal.holding() if several else nullcontext():
            yield

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever stops the run, its last whole update is saved and is what the trainer holds."""
        with self.stoppable():
            try:
                yield
            except BaseException as cause:
                with signals.deferred():
                    try:
                        self._fall_back(interrupted=isinstance(cause, KeyboardInterrupt))
                    except RunError as error:  # it must not hide what stopped the run
                        warn([str(error)])
                raise

    def require_device(self) -> None:
        """If the device has failed for good, close without saving and say what is lost."""
        if failure := failure_of(self._loop.generator.device):
            self._enter(Phase.CLOSED)
            with closing(self.recorder), suppress(RuntimeError), closing(self._monitors):
                self._loop.env.close()  # a task may use the device
            raise self.recorder.loss(failure, self._state.last.counters.env_steps)

    def adopt_manual_changes(self) -> None:
        """What the script has done to the networks becomes part of the run, and of its record."""
        state = self._state
        if self._note(self._model_changes()):
            state.commit_alone()
            if not state.counters.env_steps:  # or an early kill would start over without it
                self.save()

    @contextmanager
    def reach_envs(self) -> Iterator[Any]:
        """For `trainer.envs`. What the script does there is recorded too."""
        if not self.is_new:
            self.open()
        state, before = self._state, self._state.env_calls.changes
        with self._loop.env_streams():
            yield self._loop.env
        if state.env_calls.changes != before and not state.changing:
            self.note_script()
            request, in_code = state.env_calls.requests[-1], state.description.identity.in_code
            if self._repeats_from and manual_changes.was_made_at_first(request, in_code):
                return self._undo_env_calls(self._repeats_from)
            if not self.finished:
                self._note(manual_changes.env_change(request, state.counters.env_steps, in_code))
            state.commit_env_calls()

    @property
    def _ended_early(self) -> bool:
        limit = self._config.max_seconds
        return self._stopped or (limit is not None and self._state.counters.all_seconds >= limit)

    def _model_changes(self) -> dict[str, str]:
        """Those to adopt. A repeated one, such as pre-training, must not undo the training."""
        state = self._state
        changes = manual_changes.model_changes(self._loop, state.last)
        if changes:
            self.note_script()
        is_known = changes.keys() <= state.description.identity.in_code.keys()
        if self._repeats_from and changes and is_known:
            state.restore(self._repeats_from, Parts.NETWORKS | Parts.FROZEN, strict=False)
            warn([TAKEN_BACK])
            return {}
        return changes

    def _undo_env_calls(self, checkpoint: Checkpoint) -> None:
        """They are in its history already, and a curriculum may have moved on since."""
        self._state.restore(checkpoint, Parts.ENV_CALLS, strict=False)
        self._loop.env.close()
        self._loop.reopen(checkpoint.counters.env_steps)
        self._state.restore(checkpoint, Parts.EPISODES, strict=True)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        if phase is Phase.CLOSED:
            self.on_close.close()

    def _open_first(self) -> None:
        state = self._state
        changed = self._note(self._model_changes())
        if self.is_over:
            self.recorder.open_unchanged()
        else:
            self.recorder.open(self._config, state.description.entries, state.counters)
        self.phase = Phase.RUNNING
        if state.resumed:
            state.last = state.resumed  # which is whole, whatever becomes of `on_start`
        elif changed or state.env_calls.changes:  # or an early kill would lose them
            state.commit_alone()
            self.save()

    def _open_again(self) -> None:
        """What Ctrl-C has closed. The models and the callbacks are the same objects."""
        state, steps = self._state, self._state.counters.env_steps
        with ExitStack() as undo:
            undo.callback(self.recorder.pause)
            if not self.recorder.take_back(steps):
                return self.close()
            self._loop.reopen(steps)
            undo.callback(self._loop.env.close)
            state.restore(state.last, Parts.EPISODES, strict=True)
            self.recorder.open(self._config, state.description.entries, state.counters)
            self.phase = Phase.RUNNING
            undo.pop_all()

    def _fall_back(self, interrupted: bool) -> None:
        """After Ctrl-C, a single rank can go on. After anything else the run is closed."""
        state = self._state
        if self.phase is not Phase.RUNNING:
            return None if interrupted else self.close()
        can_go_on = interrupted and self._loop.ranks.size == 1 and state.started
        can_go_on &= not self.is_over
        state.counters = state.last.counters
        self.require_device()
        try:
            state.restore(
                state.last, ~Parts.EPISODES if can_go_on else Parts.NETWORKS, strict=False
            )
        finally:
            self._release(Phase.BUILT if can_go_on else Phase.CLOSED)

    def _release(self, phase: Phase) -> None:
        """Save, and let go of all that is open."""
        self.require_device()
        self._enter(phase)
        with closing(self._loop.env), closing(self._monitors), ExitStack() as stack:
            stack.callback(self.recorder.close if phase is Phase.CLOSED else self.recorder.pause)
            self.recorder.save(self._state.last)

    def _note(self, changes: dict[str, str]) -> bool:
        """So that a report tells this run from one that was left alone."""
        description = self._state.description
        if not changes.items() <= description.identity.in_code.items():
            description.add_in_code(changes)
            self.recorder.note(in_code=description.identity.in_code)
        return bool(changes)
