"""What `auto` picks for a GPU, which takes only the size of its memory to know."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import mappo
from mappo.cli.summary import overview
from mappo.models.networks import OwnModels
from mappo.system.devices import DeviceMemory
from mappo.system.ranks import Ranks
from mappo.training.build import build_parts
from mappo.training.plan import draft_plan, finish_plan

GIB = 1 << 30
SPREAD = "env.id=mappo/spread"


@cache
def on_cpu(*words):
    return build_parts(mappo.Config.load(*words, "device=cpu"), None, OwnModels())


def plan(*words, env=SPREAD, device="cuda", free=80, total=80):
    config, memory = mappo.Config.load(env, *words), DeviceMemory(int(free * GIB), int(total * GIB))
    source, sizes = on_cpu(env).source, on_cpu(env).plan.sizes
    draft = draft_plan(config, source, torch.device(device), OwnModels(), memory)
    return finish_plan(draft, source, sizes)


@pytest.mark.parametrize(
    ("steps", "on_cpu", "on_gpu"),
    [(1e4, 8, 8), (9e5, 128, 128), (1e6, 128, 256), (4e6, 512, 512), (1e8, 512, 2048)],
)
def test_a_long_run_gets_more_environments_on_a_gpu_than_on_a_cpu(steps, on_cpu, on_gpu):
    gpu, cpu = (plan(f"steps={steps}", device=device) for device in ("cuda", "cpu"))
    assert (gpu.envs, gpu.length) == (on_gpu, 32)
    assert (cpu.envs, cpu.length) == (on_cpu, 32)


def test_what_keeps_a_rollout_from_growing(monkeypatch):
    assert plan("steps=1e8", "rollout.envs=100").envs == 100
    assert plan("steps=1e8", env="env.id=CartPole-v1").envs == 32
    assert plan("steps=1e8", "schedule_steps=1e6").envs == 256
    assert plan("steps=4e6", "rollout.length=128").envs == 256  # 512 would leave 61 updates
    assert GIB / 8 < plan("steps=1e12", free=1).rollout_bytes <= GIB / 4
    monkeypatch.setattr(Ranks, "current", lambda: Ranks(0, 4))
    assert plan("steps=1e8").envs == 512


@pytest.mark.parametrize(("total", "block"), [(3.8, 0.5), (4, 1), (11.7, 2), (16, 4), (80, 16)])
def test_a_block_takes_up_to_a_quarter_of_the_card_whatever_is_free(total, block):
    for free in (1, total):
        made = plan(free=free, total=total)
        assert made.block_steps == block * GIB // made.activation_bytes
    assert plan("ppo.block_steps=7", total=total).block_steps == 7
    assert plan(device="cpu", total=total / 100).block_steps == on_cpu(SPREAD).plan.block_steps


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["spread"], "raise rollout.envs"),
        (["env.id=CartPole-v1"], "Try device=cpu."),
        (["spread", "rollout.envs=8192"], None),
        ([SPREAD, "rollout.envs=32", "model.hidden=[768,768]"], None),
    ],
)
def test_the_banner_says_when_a_gpu_will_not_help(words, advice):
    parts = on_cpu(*words)
    cpu, gpu = (str(overview(replace(parts, device=torch.device(x)))) for x in ("cpu", "cuda"))
    assert "too small" not in cpu
    assert ("too small for a GPU" in gpu) == bool(advice)
    assert (advice or "") in gpu
