"""What submitit runs on a node: the child process of a local sweep, alone in its allocation."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import sleep
from typing import Any

from mappo.studies.child import POLL_SECONDS, SAVING_SECONDS, Child, Order
from mappo.studies.runs import last_row
from mappo.system import signals, slurm_job

MOST_IDLE = 3  # allocations in a row that a run uses up without getting further
NOTICE_SECONDS = 3.0  # by which a pre-emption's warning may follow its SIGTERM


@dataclass
class Task:
    order: Order
    device: str  # as the config has it
    reached: float = 0  # environment steps, when it was last requeued
    idle: int = 0
    _child: Child | None = field(default=None, init=False)

    def __call__(self) -> None:
        order = replace(self.order, keys={"device": self._allocated_device()})
        with signals.deferred():
            child = self._child = Child(order, {})
        while not self._has_ended(child):
            sleep(POLL_SECONDS)
        if problem := child.problem():
            slurm_job.requeue_if_preempted()
            sleep(NOTICE_SECONDS)
            sys.exit(f"error: {problem}")

    def checkpoint(self) -> Any:
        """submitit calls this on SLURM's warning, and requeues the job with what it returns."""
        from submitit.helpers import DelayedSubmission

        if self._child:
            self._child.ask_to_stop()
            with signals.notices_ignored():
                self._child.wait(SAVING_SECONDS)
                self._child.end()
        reached = last_row(Path(self.order.folder)).get("env_steps", 0)
        idle = self.idle
        if reached > self.reached:
            idle = 0
        elif not slurm_job.is_interrupted():
            idle += 1
        if idle == MOST_IDLE:
            sys.exit(
                f"error: it got no further in {MOST_IDLE} allocations in a row. Raise --slurm "
                "timeout_min, which must cover the start, an update or the scoring, and "
                "signal_delay_s."
            )
        return DelayedSubmission(Task(self.order, self.device, reached, idle))

    def _allocated_device(self) -> str:
        """A run must neither go over to the CPU beside its GPU, nor take one that is another's."""
        if self.device != "auto":
            return self.device
        has_gpu = any(map(os.environ.get, ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")))
        return "cuda" if has_gpu else "cpu"

    @staticmethod
    def _has_ended(child: Child) -> bool:
        with signals.deferred():  # `checkpoint` must not find the lock of `poll` taken
            return child.process.poll() is not None
