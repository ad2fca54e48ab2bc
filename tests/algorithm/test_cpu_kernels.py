"""The choice between MKL and oneDNN. Torch follows it only on a CPU with AVX-512."""

import pytest
import torch

from mappo import Config, Trainer
from mappo.algorithm import cpu_kernels
from mappo.cli.summary import overview

ZEN_5 = {"sse4a": True, "avx512_f": True}
LARGE = ("spread", "rollout.envs=256", "ppo.minibatches=1", "ppo.epochs=1", "threads=1")


@pytest.fixture
def cpu(monkeypatch):
    if not hasattr(torch.cpu, "get_capabilities") or not cpu_kernels._keeps_float32():
        pytest.skip("This torch or this CPU never gets oneDNN.")
    return lambda has: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)


@pytest.mark.parametrize(
    ("has", "words", "chosen"),
    [
        (ZEN_5, [], True),
        (ZEN_5, ["rollout.envs=8"], False),
        (ZEN_5, ["precision=float32"], False),
        (ZEN_5 | {"avx512_f": False}, [], False),
        (ZEN_5 | {"sse4a": False}, [], False),
    ],
)
def test_large_products_on_amd_get_onednn_and_the_banner_says_so(cpu, has, words, chosen):
    cpu(has)
    with Trainer(Config.load(*LARGE, "device=cpu", *words)) as trainer:
        assert ("oneDNN" in dict(overview(trainer.parts))["kernels"]) == chosen


def test_the_networks_run_under_it_with_a_ratio_of_one_and_it_is_put_back(cpu):
    cpu(ZEN_5)
    seen = set()
    with Trainer(Config.load(*LARGE, "device=cpu")) as trainer:
        trainer.step()
        for model in (trainer.networks.players["agent"].actor, trainer.networks.critic):
            model.register_forward_hook(lambda *_: seen.add(torch.get_float32_matmul_precision()))
        metrics = trainer.step()
    assert seen == {"medium"}
    assert metrics["kl/agent"] < 1e-10  # the one epoch measures it before the one step
    assert torch.get_float32_matmul_precision() == "highest"
