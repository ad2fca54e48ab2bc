"""Settings drawn at random, whose best one shows what a little tuning would gain on a task."""

from random import Random

COUNT = 8
CHOICES = {
    "rollout.envs": "8 16 32 64 128",
    "rollout.length": "8 16 32 64 128",
    "model.hidden": "[64,64] [128,128] [256,256]",
    "model.layer_norm": "false true",
    "ppo.epochs": "1 2 4 8",
    "ppo.minibatches": "1 2 4 8",
    "ppo.lr": "0.001 0.003 0.01",
    "ppo.gamma": "0.9 0.95 0.98 0.99 0.997",
    "ppo.gae_lambda": "0.7 0.8 0.9 0.95",
    "ppo.entropy": "0 0.003 0.01 0.03 0.1",
}


def random_settings(task: str) -> list[tuple[str, ...]]:
    """A task always gets the same ones."""
    draw = Random(task).choice
    return [
        tuple(f"{key}={draw(values.split())}" for key, values in CHOICES.items())
        for _ in range(COUNT)
    ]
