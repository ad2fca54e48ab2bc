"""One run of the suite: it reads FOLDER/order.json, and writes FOLDER/result.json.

It also has to work with the product of an earlier commit.
"""

import json
import os
import random
import sys
from pathlib import Path
from statistics import mean

import numpy as np
import torch

import mappo
from untuned.tasks import EXPLOITABILITY, Task

ONE_CORE = ("device=cpu", "threads=1", "rollout.workers=0")
SCORING_SEED = 1_000_000  # every policy meets the same episodes, and none that it trained on


def main(folder: Path) -> None:
    order = json.loads((folder / "order.json").read_text())
    task, seed, steps = Task(**order["task"]), order["seed"], order["steps"]
    random.seed(seed)  # as `mappo train` does, for constructors that draw
    np.random.seed(seed)
    torch.manual_seed(seed)
    if order["player"] == "random":
        score, seconds = random_score(task, folder / "run"), 0.0
    elif order["player"] == "peer":
        from untuned import on_sb3

        on_sb3.finish_imports()
        began = cpu_seconds()
        model = on_sb3.train(task.env, steps, seed)
        seconds, steps = cpu_seconds() - began, model.num_timesteps
        score = on_sb3.mean_return(model, task.env, task.episodes, SCORING_SEED)
    else:
        config = config_of(task, folder / "run", f"steps={steps}", f"seed={seed}", *order["keys"])
        build, began = mappo.Trainer, cpu_seconds()  # that name imports the trainer
        with build(config) as trainer:
            trainer.train(progress=False)
        seconds, steps = cpu_seconds() - began, trainer.env_steps
        score = score_of(task, folder / "run")
    draft = folder / "result.draft"
    draft.write_text(json.dumps({"score": score, "steps": steps, "seconds": seconds}) + "\n")
    draft.rename(folder / "result.json")


def config_of(task: Task, run: Path, *keys: str) -> mappo.Config:
    words = f"env.id={task.env}", f"env.kwargs={task.kwargs}", *ONE_CORE, *keys
    return mappo.Config.load(*words).replace({"run_dir": str(run)})


def score_of(task: Task, run: Path, *overrides: str) -> float:
    """The final policy plays in its own mode, as it would for a user."""
    if task.metric == EXPLOITABILITY:
        from exploitability import exploitability

        return exploitability(mappo.Config.load(run), mappo.Policy.load(run))
    if task.opponent:
        overrides += (f"fixed.{task.opponent}=random",)
    played = mappo.evaluate(run, *overrides, episodes=task.episodes, seed=SCORING_SEED)
    if task.metric != "return":
        return played.final[task.metric]
    return mean(score.mean for group, score in played.scores.items() if group != task.opponent)


def random_score(task: Task, run: Path) -> float:
    """A run has to exist before it can be scored. This one's policy is uniform and stays so."""
    tiny = "steps=1", "seed=0", "rollout.envs=2", "rollout.length=8"
    config = config_of(task, run, *tiny, "model.head_gain=1e-9", "ppo.lr=1e-12")
    with mappo.Trainer(config) as trainer:
        groups = trainer.train(progress=False).groups
    return score_of(task, run, *(f"fixed.{group}=random" for group in groups))


def cpu_seconds() -> float:
    """With those of any workers that have ended."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
