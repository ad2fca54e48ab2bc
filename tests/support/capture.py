"""A recorder that acts on a CPU as graph capture does on a GPU, and runs to try it on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.updates import run, weights

aten = torch.ops.aten
# What reads a value back, copies one from the host, or has a shape that depends on values.
UNCAPTURABLE = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.lift_fresh),
    *(aten.nonzero, aten.masked_select, aten._unique2, aten.bincount),
}
ONCE = {"ppo.epochs": 1}  # a second epoch is the same calls again, and "plain" has one
SETTINGS = {
    "plain": ["mappo/spread", {"env.kwargs.max_cycles": 8}],
    "cut episodes": ["mappo/spread", {"env.kwargs.max_cycles": 6, "model.memory": "gru"}, ONCE],
    "everything": [
        "mappo/tag",
        {"env.kwargs.max_cycles": 4, "env.kwargs.continuous_actions": True, "env.reward": "team"},
        {"model.memory": "lstm", "model.previous_action": True, "model.previous_reward": True},
        {"critic.actions": True, "critic.pool": "attention", "ppo.kl_penalty": 0.2},
        {"model.activation": "relu", "ppo.optimizer": "muon", "ppo.block_steps": 10},
        ONCE,
    ],
    "short episodes": ["mappo/recall", {"env.kwargs.delay": 2, "model.memory": "gru"}, ONCE],
    "metrics": ["mappo/navigation", {"env.kwargs.max_cycles": 11, "fixed.agent_1": "random"}, ONCE],
}
SCHEDULES = {
    "ppo.minibatches": 3,
    "ppo.lr_schedule": "linear",
    "ppo.entropy_final": 0,
    "steps": 500,
    "cpu_tapes": False,
}


class Tape(TorchDispatchMode):
    """Notes each operation with the very tensors that it used, as a graph keeps addresses."""

    def __init__(self):
        super().__init__()
        self.operations = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        masked = operation.overloadpacket is aten.index and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        number = operation.overloadpacket is aten.lift_fresh and not args[0].ndim
        if (operation.overloadpacket in UNCAPTURABLE and not number) or masked:
            raise RuntimeError(f"{operation} is not permitted while capturing")
        result = operation(*args, **kwargs or {})
        if torch.Tag.inplace_view not in operation.tags and not is_view(operation, args, result):
            self.operations.append((operation, *aliased((args, kwargs or {}, listed(result)))))
        return result

    @torch.inference_mode()
    def replay(self):
        for operation, args, kwargs, results in self.operations:
            for old, new in zip(results, listed(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def is_view(operation, args, result):
    """It launches no kernel. Some operations that are declared as views copy when they must."""
    return operation.is_view and all(torch._C._is_alias_of(x, args[0]) for x in listed(result))


def listed(result):
    return result if isinstance(result, list | tuple) else (result,)


def aliased(x):
    """The same memory under new tensors, which keep today's shapes."""
    if isinstance(x, torch.Tensor):
        return x.detach()
    if isinstance(x, list | tuple):
        return [aliased(item) for item in x]
    return {key: aliased(item) for key, item in x.items()} if isinstance(x, dict) else x


class TapeRecorder:
    """Its recording does the work, so that stands for the first replay."""

    graphs = replays = 0

    def warm_up(self, function):
        return function(), None

    def record(self, function, generators):
        with Tape() as tape:
            outputs = function()
        self.graphs, calls = self.graphs + 1, []

        def replay():
            if calls:
                self.replays += 1
                tape.replay()
            calls.append(None)

        return outputs, replay


def untimed(history):
    return [{k: x for k, x in row.items() if not k.startswith("time/")} for row in history]


def assert_same_training(replayed, eager, updates=10):
    for mine, theirs in zip(*(untimed(run(x, updates)) for x in (replayed, eager)), strict=True):
        assert mine == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(*(weights(x.networks) for x in (replayed, eager)), atol=1e-4, rtol=0)
