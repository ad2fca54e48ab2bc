"""Telling that SLURM or torchrun has started a job again."""

import os
import time
from dataclasses import dataclass

from mappo.system import slurm_job, torchrun
from mappo.system.ranks import Ranks

# With its number, these tell a job from one that had that number on another cluster, or earlier.
_SLURM_JOB = ("CLUSTER_NAME", "JOB_NAME", "SUBMIT_HOST", "SUBMIT_DIR")


@dataclass(frozen=True)
class Attempt:
    """One of the times that a job is started. All commands of a job script share it."""

    slurm_job: str | None
    requeues: int  # of that job, so far
    allocation: str | None  # differs between any two attempts under SLURM, where that is known
    workers: dict[str, str]  # by place under a torchrun on any host, the worker that has it
    time: float  # when the command started

    @classmethod
    def current(cls, ranks: Ranks) -> "Attempt | None":
        """That of rank 0, on every rank. None if nothing would start this command again."""
        workers = {k: x for each in ranks.gather(torchrun.own_worker()) for k, x in each.items()}
        own = cls(
            slurm_job=_slurm_job(ranks),
            requeues=0 if ranks.rank else slurm_job.requeues(),
            allocation=_allocation(),
            workers=workers,
            time=time.time(),
        )
        first = ranks.gather(own)[0]
        return first if first.slurm_job or first.workers else None

    def restarts(self, earlier: "Attempt") -> bool:
        """Whether this is a later attempt of the same job.

        torchrun's own id and count cannot tell: ids are reused, and each host counts for itself.
        """
        if self._shares_job_with(earlier) and self.requeues > earlier.requeues:
            return True
        return any(earlier.workers.get(k, worker) != worker for k, worker in self.workers.items())

    def took_number_of(self, other: "Attempt") -> bool:
        """Whether this belongs to a new job, to which SLURM has given the number of `other`."""
        is_later = self.time > other.time and self.requeues <= other.requeues
        is_known = bool(self.allocation and other.allocation)
        is_apart = is_known and self.allocation != other.allocation
        return self._shares_job_with(other) and is_later and is_apart

    def _shares_job_with(self, other: "Attempt") -> bool:
        return self.slurm_job is not None and self.slurm_job == other.slurm_job


def _slurm_job(ranks: Ranks) -> str | None:
    if not (number := slurm_job.number()):
        return None
    # The tasks of one srun, and the workers of one torchrun, may each train alone.
    task = ("SLURM_PROCID", "LOCAL_RANK") if ranks.size == 1 else ()
    names = [*task, *(f"SLURM_{name}" for name in _SLURM_JOB)]
    return " ".join(filter(None, [number, *map(os.environ.get, names)]))


def _allocation() -> str | None:
    """Older versions of SLURM give no start time. Outside srun, they name the script's process."""
    script = None if "SLURM_STEP_ID" in os.environ else os.environ.get("SLURM_TASK_PID")
    return os.environ.get("SLURM_JOB_START_TIME", script)
