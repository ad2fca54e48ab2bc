"""JaxMARL beside torch on a GPU. With --cpu-for-cuda the CPU stands in."""

import pytest
import torch

from mappo.adapters.source import open_source
from mappo.config.keys import EnvConfig
from mappo.trees import named_leaves, tree_map
from tests.support.playing import opened, play
from tests.support.processes import Process

pytestmark = pytest.mark.cuda

RELAY = "tests.adapters.batched.jax_envs:Relay"  # a user's file, which imports JaxMARL itself


def test_jax_steps_on_the_last_gpu_as_on_the_cpu(device):
    """With two GPUs, that one is not torch's current device."""
    place = torch.device("cpu" if device == "cpu" else f"cuda:{torch.cuda.device_count() - 1}")
    source = open_source(EnvConfig(id=RELAY), None, place)
    if device != "cpu" and "gpu" not in source.api:
        pytest.skip("needs a JAX for CUDA")
    with opened(RELAY, envs=4) as here:
        _, steps, actions = play(here, 6)
    there = source.open(4, 0, state=True)
    there.reset(0)
    for expected, chosen in zip(steps, actions, strict=True):
        found = named_leaves(there.step(tree_map(lambda x: x.to(place), chosen)))
        assert {x.device for x in found.values()} == {place}
        torch.testing.assert_close(found, named_leaves(expected), check_device=False)


def share_left_by_jax():
    before = torch.cuda.mem_get_info()[0]
    open_source(EnvConfig(id=RELAY), None, torch.device("cuda")).open(4, 0, state=True).reset(0)
    print(torch.cuda.mem_get_info()[0] / before)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="a CPU has no such reserve")
def test_a_users_file_that_imports_jaxmarl_leaves_the_gpu_to_torch():
    ending = Process(share_left_by_jax).wait()
    assert ending.code == 0, ending.err
    assert float(ending.out.split()[-1]) > 0.5  # JAX's own default leaves a quarter
