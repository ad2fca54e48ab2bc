"""One seed gives one run, whatever else is switched on."""

import gc
import sys

import pytest
import torch

from mappo import Callback, Config, Trainer
from mappo.cli import main
from tests.support.runs import PYTHON, RECURRENT, assert_same_run, equal, newest, train
from tests.support.small_envs import Counting
from tests.support.trainers import tiny, trained


@pytest.mark.parametrize("env", [(), PYTHON], ids=["tensor task", "python"])
def test_the_seed_alone_decides_a_run_with_evaluation_on_or_off(env):
    trained(*env, *RECURRENT)
    torch.rand(5)
    trained(*env, *RECURRENT, "run_dir=again")
    assert_same_run("run", "again")
    trained(*env, *RECURRENT, "run_dir=evaluated", "eval.every_steps=50", "eval.episodes=2")
    assert equal(newest().shared, newest("evaluated").shared)
    trained(*env, *RECURRENT, "run_dir=other", "seed=4")
    assert not equal(newest().shared, newest("other").shared)


def test_workers_change_nothing_and_environments_differ_from_each_other():
    class Watch(Callback):
        def on_rollout(self, trainer, rollout):
            self.rewards = rollout.outcomes["agent"].reward.frac().sum((0, 2))  # the noise alone

    watch = Watch()
    trained(*PYTHON)
    trained(*PYTHON, "rollout.workers=2", "run_dir=pooled", callbacks=watch)
    assert_same_run("run", "pooled")
    assert watch.rewards.diff().abs().min() > 1e-3


def test_training_from_a_runs_config_repeats_it_in_a_new_folder():
    assert train(*RECURRENT, "seed=auto") == 0
    measured = "replay=off", "eval.sample=true", "model.action_range=null"  # these stay `auto`
    assert "auto" not in Config.load("run/config.yaml", *measured).to_yaml()
    assert main(["train", "run/config.yaml"]) == 0
    assert_same_run("run", "runs/spread-1")


def test_training_leaves_the_callers_random_stream_and_threads_alone():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    trained("threads=2", "steps=1", "eval.every_steps=1", "eval.episodes=1")
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads


def test_memory_is_flat_over_20_000_episodes_of_two_steps():
    def census():
        gc.collect()
        objects = gc.get_objects()
        tensors = [x for x in objects if type(x) is torch.Tensor]
        return len(objects), len(tensors), sum(x.numel() for x in tensors), sys.getallocatedblocks()

    config = tiny(
        "rollout.envs=50",
        "rollout.length=8",
        "steps=300000",
        "critic.input=local",
        "rollout.workers=0",
    )
    with Trainer(config, env=lambda: Counting(agents=1, length=2)) as trainer:
        for _ in range(5):
            trainer.step()
        before = census()
        for _ in range(100):
            metrics = trainer.step()
        objects, tensors, numbers, blocks = (a - b for a, b in zip(census(), before, strict=True))
    assert metrics["episode_length/agent"] == 2
    assert tensors <= 0 and numbers <= 0
    assert objects < 100 and blocks < 2000  # under one per update, and one per ten episodes
