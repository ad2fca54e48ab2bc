"""Stand-ins for SLURM's commands. `make test-slurm` has the real ones."""

import os
from pathlib import Path


def stand_in(monkeypatch, command, says):
    """The command prints `says`, and adds its arguments to the file `COMMAND.calls`."""
    script = Path("bin", command).absolute()
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\necho "$@" >> {command}.calls\necho "{says}"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)


def in_job(monkeypatch, state="RUNNING", preempted="None", requeue=1, restarts=0):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    status = f"JobState={state} Requeue={requeue} Restarts={restarts}\n PreemptTime={preempted}"
    stand_in(monkeypatch, "scontrol", f"JobId=7 JobName=x\n {status}")
