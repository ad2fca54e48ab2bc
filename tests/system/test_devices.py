import psutil
import pytest
import torch

from mappo.errors import MappoWarning, UsageError
from mappo.system import devices
from mappo.system.devices import device_memory, kernel_problem, resolve_device
from mappo.system.joining import process_group

CPU = torch.device("cpu")


@pytest.fixture
def unusable_gpu(monkeypatch):
    """Torch counts a GPU, and then really fails to start it."""
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_auto_says_why_it_leaves_an_unusable_gpu(unusable_gpu):
    with pytest.warns(MappoWarning, match=r"takes the CPU.*cannot run a kernel.*(CUDA|NVIDIA)"):
        assert resolve_device("auto") == CPU


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_an_unusable_gpu_that_was_asked_for_is_refused(unusable_gpu, name):
    with pytest.raises(UsageError, match=f"device={name}, but.*cannot run a kernel.*device=cpu"):
        resolve_device(name)


def test_a_rank_with_an_unusable_gpu_stops_before_it_joins_the_others(unusable_gpu, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(UsageError, match="cannot run a kernel"), process_group("auto"):
        pass


@pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")
def test_auto_says_nothing_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert resolve_device("auto") == CPU


def test_the_trial_kernel_is_read_back_and_draws_no_random_number():
    before = torch.get_rng_state()
    assert kernel_problem(CPU) is None
    assert torch.equal(torch.get_rng_state(), before)
    assert "meta" in kernel_problem(torch.device("meta"))


def test_the_ranks_of_a_machine_share_what_its_tightest_limit_leaves(monkeypatch):
    monkeypatch.setattr(devices, "memory_left", lambda own: [psutil.virtual_memory().total, 4000])
    assert device_memory(CPU).free == 4000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert device_memory(CPU).free == 1000


def test_gpu_memory_that_torch_only_caches_counts_as_free(monkeypatch):
    cached = [30]
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 - sum(cached), 80))
    assert device_memory(torch.device("cuda")).free == 70


@pytest.mark.cuda
def test_auto_takes_a_gpu_that_works():
    device = resolve_device("auto")
    memory = device_memory(device)
    assert device.type == "cuda"
    assert 0 < memory.free < memory.total
