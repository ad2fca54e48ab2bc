"""The commands on a tiny run, and readers for what it leaves behind."""

from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mappo.cli import main
from mappo.run import checkpoints
from tests.support.stored import rows, untimed
from tests.support.trainers import TINY, UPDATE

RECURRENT = (
    *("model.memory=gru", "model.memory_size=8", "model.chunk=3", "model.previous_action=true"),
    *("ppo.entropy_final=0", "ppo.kl_penalty=0.1"),
)
ENVS = "tests.support.run_envs"
PYTHON = (f"env.id={ENVS}:Mortal", "rollout.workers=0")
FAULTY = f"env.id={ENVS}:Faulty"


def train(*words):
    """The command's exit code."""
    return main(["train", *TINY, *words])


def resume(*words, run="run"):
    return main(["train", "--resume", str(run), *words])


def newest(run="run"):
    return checkpoints.newest(Path(run))[0]


def saved(run="run"):
    """The update of each numbered checkpoint."""
    files = sorted(Path(run).glob("checkpoints/step-*.safetensors"))
    return [int(file.stem.removeprefix("step-")) // UPDATE for file in files]


def logged(run="run"):
    """The update of each row."""
    return [row["env_steps"] // UPDATE for row in rows(run)]


def events(run="run"):
    """As TensorBoard reads them, but with nothing thinned out and no repeated step hidden."""
    sizes = {"scalars": 0, "images": 0, "tensors": 0}
    return EventAccumulator(str(run), sizes, purge_orphaned_data=False).Reload()


def equal(one, other, prefix=""):
    names = [name for name in one | other if name.startswith(prefix)]
    assert names
    return all(torch.equal(one[name], other[name]) for name in names)


def assert_same_run(one, other):
    assert untimed(one) == untimed(other)
    assert equal(newest(one).shared, newest(other).shared)
