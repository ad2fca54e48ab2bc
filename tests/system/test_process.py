"""A trainer shares its process with the user's program, and with other trainers."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import mappo
from mappo.cli import main
from tests.support.processes import Process
from tests.support.trainers import default_trainer
from tests.support.updates import run, weights


def test_trainers_built_in_threads_with_one_seed_agree():
    def train(_):
        trainer = default_trainer("mappo/spread", "threads=1", "rollout.envs=4")
        run(trainer, 3)
        return weights(trainer.networks)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(train, range(3)))
    alone = train(None)
    assert all(torch.equal(result, alone) for result in results)


def test_another_default_dtype_is_refused_by_name():
    trainer = default_trainer("mappo/spread")
    policy = Path(__file__).parents[1] / "fixtures/format-1/navigation.safetensors"
    torch.set_default_dtype(torch.float64)
    try:
        for use in (lambda: default_trainer("mappo/spread"), trainer.step):
            with pytest.raises(mappo.UsageError, match=r"set_default_dtype\(torch.float32\)"):
                use()
        with pytest.raises(mappo.UsageError, match=r"default dtype is torch.float64"):
            mappo.Policy.load(policy)
    finally:
        torch.set_default_dtype(torch.float32)


def allocator_settings(by_command):
    calls, library = [], ctypes.CDLL

    class Watched(library):
        def mallopt(self, *arguments):
            calls.append(arguments)

    ctypes.CDLL = Watched
    if by_command:
        main(["train", "steps=1", "rollout.envs=2", "rollout.length=2"])
    else:
        default_trainer("mappo/spread", "steps=1").train(progress=False)
    return len(calls)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has mallopt")
def test_only_the_command_line_changes_the_allocator():
    assert [Process(allocator_settings, x).wait().code for x in (False, True)] == [0, 2]
