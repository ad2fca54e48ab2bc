"""What makes a GPU slow can be counted on a CPU: kernel launches, and waits for their results."""

import pytest
import torch

import mappo
from scripts.benchmarks.launches import count

BUDGET = 5455


def counted(*words):
    return count(mappo.Config.load(*words, "device=cpu", "seed=0"))


@pytest.mark.parametrize(
    "words",
    [["spread-gpu"], ["recall", "ppo.epochs=2"], ["tag", "ppo.epochs=1", "rollout.length=25"]],
)
def test_launches_do_not_grow_with_the_batch_and_only_the_metrics_are_read_back(words, monkeypatch):
    reads, words = [], [*words, "ppo.minibatches=4"]
    few = counted(*words, "rollout.envs=8", "steps=1e6")
    for name in ("tolist", "numpy"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=read: reads.append(x) or read(x))
    trainer = mappo.Trainer(
        mappo.Config.load(*words, "rollout.envs=8", "cpu_tapes=false", "device=cpu")
    )
    with trainer:
        trainer.step()
        reads.clear()
        trainer.step()
        assert len(reads) == 1
    many = counted(*words, "rollout.envs=128", "steps=1e6")
    assert (many.launches, many.waits) == (few.launches, 0)


def test_the_gpu_preset_keeps_within_its_budget_when_minibatches_are_padded():
    assert 1000 < counted("spread-gpu", "rollout.envs=7").launches <= BUDGET
