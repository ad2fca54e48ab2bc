"""Runs of a few milliseconds per update, and readers for what they leave behind."""

import json
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mappo import Config, Trainer
from mappo.cli import main
from mappo.run import checkpoints

UPDATE = (
    28  # steps. Episodes of 25 steps do not end with rollouts of 7, and chunks do not fill them.
)
TINY = (
    *("env.id=mappo/spread", "rollout.envs=4", "rollout.length=7", "seed=3", "threads=1"),
    *("device=cpu", "model.hidden=[8]", "ppo.epochs=1", "ppo.minibatches=2", "run_dir=run"),
    f"steps={4 * UPDATE}",
)
RECURRENT = (
    *("model.memory=gru", "model.memory_size=8", "model.chunk=3", "model.previous_action=true"),
    *("ppo.entropy_final=0", "ppo.kl_penalty=0.1"),
)
ENVS = "tests.run.run_envs"
PYTHON = (f"env.id={ENVS}:Mortal", "rollout.workers=0")
FAULTY = f"env.id={ENVS}:Faulty"


def steps(updates):
    return f"steps={updates * UPDATE}"


def tiny(*words):
    return Config.load(*TINY, *words)


def trained(*words, **code):
    trainer = Trainer(tiny(*words), **code)
    trainer.train(progress=False)
    return trainer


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


def rows(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def logged(run="run"):
    """The update of each row."""
    return [row["env_steps"] // UPDATE for row in rows(run)]


def untimed(run="run"):
    timed = ("seconds", "steps_per_second", "time/")
    return [{k: x for k, x in row.items() if not k.startswith(timed)} for row in rows(run)]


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


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}
