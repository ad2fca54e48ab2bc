"""A policy on another device than its inputs, and on one that has no float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mappo import GroupSpec, Policy, Slots
from mappo.models.checks.shapes import random_tree
from mappo.trees import tree_map
from tests.support.games import lively_policy

CPU, MPS = torch.device("cpu"), torch.device("mps")
SEES = Dict(
    action_mask=Box(0, 1, (3,), np.int8),
    board=Box(-1, 1, (3, 3, 2), np.float64),
    radar=Box(-5, 5, (3,), np.float64),
)
DOES = Dict(
    aim=Box(0.1, 0.3, (2,), np.float64),
    bid=Box(2**24 + 1, 2**24 + 9, (1,), np.int64),  # float32 has only the even ones
    fire=Discrete(3),
    move=Box(-1, 1, (2,)),
)


class PretendMps(TorchFunctionMode):
    """CPU tensors that say they are on mps, and refuse float64 and CPU operands as those do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func == torch.Tensor.device.__get__:
            return MPS if self.holds(args[0]) else CPU
        if func is torch.Tensor.cpu:
            return args[0].clone()
        operands = args[0] if func is torch.Tensor.__deepcopy__ else (args, kwargs)  # not its memo
        given = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
        there = any(map(self.holds, given))
        if func is torch.Tensor.to:
            kwargs.pop("copy", None)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            assert not (there and dtype == torch.float64), "mps has no float64"
            result = args[0].to(dtype or args[0].dtype, copy=True)
            there = device == MPS if device else there
        else:
            if there and func not in (torch._has_compatible_shallow_copy_type, SET_DATA):
                assert all(self.holds(x) or not x.ndim for x in given), f"mixed devices in {func}"
            if kwargs.get("device"):
                there, kwargs["device"] = kwargs["device"] == MPS, CPU
            result = func(*args, **kwargs)
        for x in tree_leaves(result):
            if there and isinstance(x, torch.Tensor):
                assert x.dtype != torch.float64, "mps has no float64"
                x.untyped_storage().on_mps = True
        return result

    @staticmethod
    def holds(x):
        return hasattr(x.untyped_storage(), "on_mps")


SET_DATA = torch.Tensor.data.__set__
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an mps device")


@pytest.fixture(
    params=[
        "pretend mps",
        pytest.param("mps", marks=needs_mps),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def device(request, monkeypatch, saved):
    if request.param != "pretend mps":
        yield request.param
        return
    cpu_generators = vars(torch) | {"Generator": lambda device: torch.Generator()}
    monkeypatch.setattr("mappo.policy.torch", SimpleNamespace(**cpu_generators))
    with PretendMps():
        yield "mps"


@pytest.fixture
def saved():
    group = GroupSpec(("a_0", "a_1"), SEES, DOES, masked=True)
    keys = {"memory": "gru", "previous_action": True, "previous_reward": True}
    return lively_policy({"a": group}, **keys).save("saved")


def assert_alike(got, wanted):
    """As far as TF32, which cuDNN uses by default, allows."""
    torch.testing.assert_close(got, wanted, atol=1e-2, rtol=0)


@pytest.mark.parametrize("agents", [("a_0", "a_1"), ("a_1",)])
def test_act_gives_what_it_gives_on_the_cpu(saved, device, agents):
    here, there = Policy.load(saved), Policy.load(saved, device=device)
    assert there.device.type == device
    SEES.seed(0)
    for _ in range(2):
        seen, rewards = {agent: SEES.sample() for agent in agents}, dict.fromkeys(agents, 0.5)
        assert_alike(there.act(seen, rewards=rewards), here.act(seen, rewards=rewards))
    assert all(map(DOES.contains, there.act(seen, None, False, rewards=rewards).values()))


@pytest.mark.parametrize("as_slots", [False, True])
@pytest.mark.parametrize("moved", ["policy", "inputs", "both"])
def test_act_batch_answers_on_the_device_of_the_observations(saved, device, moved, as_slots):
    here = Policy.load(saved)
    policy = here.to("cpu" if moved == "inputs" else device)
    inputs, rng = "cpu" if moved == "policy" else device, np.random.default_rng(0)
    for _ in range(2):
        seen = random_tree(SEES, (4, 2), rng)
        rewards = torch.ones(4, 2, dtype=torch.float64)
        if as_slots:
            seen = Slots.everyone(seen, torch.zeros(4, 2, dtype=bool), seen["action_mask"] != 0)
        wanted = here.act_batch({"a": seen}, rewards={"a": rewards})["a"]
        if inputs != "cpu":
            seen, rewards = tree_map(
                lambda x: (x.float() if x.is_floating_point() else x).to(inputs), (seen, rewards)
            )
        got = policy.act_batch({"a": seen}, rewards={"a": rewards})["a"]
        places = dict.fromkeys(DOES, inputs) | ({"aim": "cpu"} if inputs == "mps" else {})
        assert {key: x.device.type for key, x in got.items()} == places
        assert_alike(tree_map(lambda x: x.cpu(), got), wanted)


def test_a_trip_to_the_device_leaves_the_file_the_same(saved, device):
    there = Policy.load(saved, device=device)
    wanted = Policy.load(saved).modules["a"].state_dict()
    for back in (there.to("cpu"), Policy.load(there.save("again"))):
        torch.testing.assert_close(back.modules["a"].state_dict(), wanted, atol=0, rtol=0)
