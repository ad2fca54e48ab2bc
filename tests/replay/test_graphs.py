"""Graph replay against eager calls: on a GPU, and on a CPU with a recorder that acts like one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import mappo
from mappo.algorithm.precision import tensor_cores
from mappo.trees import tree_map
from mappo_envs.spread import Spread
from tests.algorithm.training import run, small_trainer, weights

aten = torch.ops.aten
# What reads a value back, copies one from the host, or has a shape that depends on values.
UNCAPTURABLE = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.lift_fresh),
    *(aten.nonzero, aten.masked_select, aten._unique2, aten.bincount),
}
SETTINGS = {
    "plain": ["mappo/spread", {"env.kwargs.max_cycles": 8}],
    "three clocks": ["mappo/spread", {"env.kwargs.max_cycles": 6, "model.memory": "gru"}],
    "everything": [
        "mappo/tag",
        {"env.kwargs.max_cycles": 4, "env.kwargs.continuous_actions": True, "env.reward": "team"},
        {"model.memory": "lstm", "model.previous_action": True, "model.previous_reward": True},
        {"critic.actions": True, "critic.pool": "attention", "ppo.kl_penalty": 0.2},
        {"model.activation": "relu", "ppo.optimizer": "muon", "ppo.block_steps": 10},
    ],
    "metrics": ["mappo/navigation", {"env.kwargs.max_cycles": 8, "fixed.agent_1": "random"}],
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

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        masked = operation.overloadpacket is aten.index and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if operation.overloadpacket in UNCAPTURABLE or masked:
            raise RuntimeError(f"{operation} is not permitted while capturing")
        result = operation(*args, **kwargs or {})
        if torch.Tag.inplace_view not in operation.tags:  # the aliases below keep today's shapes
            used = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.operations.append((operation, *used))
        return result

    @torch.inference_mode()
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            again = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    """Its recording does the work, so that stands for the first replay."""

    replays = 0

    def warm_up(self, function):
        return function(), None

    def record(self, function, generators):
        with Tape() as tape:
            outputs = function()
        calls = []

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


@pytest.mark.parametrize("name", SETTINGS)
def test_replaying_the_recorded_operations_trains_as_eager_calls_do(name):
    replayed, eager = (small_trainer(*SETTINGS[name], SCHEDULES) for _ in range(2))
    recorder = TapeRecorder()
    replayed.loop.replay_graphs(recorder)
    assert_same_training(replayed, eager)
    assert recorder.replays == (4 if name == "three clocks" else 8) + 8


def test_a_failed_capture_says_why_and_training_goes_on():
    class Refusing(TapeRecorder):
        def record(self, function, generators):
            raise RuntimeError("operation not permitted when stream is capturing")

    replayed, eager = (small_trainer(*SETTINGS["plain"]) for _ in range(2))
    replayed.loop.replay_graphs(Refusing())
    with pytest.warns(mappo.MappoWarning, match="without a CUDA graph: operation not permitted"):
        assert_same_training(replayed, eager, updates=4)


def test_a_task_that_replaces_its_tensors_is_not_replayed():
    class Counting(Spread):
        def _advance(self, actions):
            super()._advance(actions)
            self.total = self.reward["agent"] + getattr(self, "total", 0)

    trainer = small_trainer(Counting)
    trainer.loop.replay_graphs(TapeRecorder())
    with pytest.warns(mappo.MappoWarning, match="replaces its total"):
        run(trainer, 1)


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_switched_for_a_block_alone(tf32):
    owners = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    before = [owner.fp32_precision for owner in owners]
    with tensor_cores(tf32):
        assert [owner.fp32_precision for owner in owners] == ["tf32" if tf32 else "ieee"] * 2
    assert [owner.fp32_precision for owner in owners] == before


def test_what_cannot_be_captured_is_named():
    trainer = small_trainer("CartPole-v1", {"ppo.target_kl": 0.1})
    with pytest.warns(mappo.MappoWarning) as caught:
        trainer.loop.replay_graphs(TapeRecorder())
    rollout, update = (str(warning.message) for warning in caught)
    assert "needs a tensor task" in rollout
    assert "KL stop" in update


@pytest.mark.parametrize("name", SETTINGS)
def test_no_tensor_is_made_on_another_device(name):
    """Whatever forgets its device lands on `meta` here, as it would on the CPU beside a GPU."""
    moved, plain = (small_trainer(*SETTINGS[name], SCHEDULES) for _ in range(2))
    with torch.device("meta"):
        history = run(moved, 2)
    assert untimed(history) == untimed(run(plain, 2))


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_bfloat16_is_close_to_float32(memory):
    settings = {"model.memory": memory, "model.activation": "relu"}
    full, half = (
        small_trainer("mappo/spread", settings, {"precision": precision})
        for precision in ("float32", "bfloat16")
    )
    values = [
        tree_map(torch.clone, x.loop.collector.collect().values)["agent"] for x in (full, half)
    ]
    assert 0 < (values[0][0] - values[1][0]).abs().max() < 0.02
    before = weights(half.networks)
    run(half, 1)
    assert 0 < (weights(half.networks) - before).abs().max() < 0.1


@pytest.mark.cuda
@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_cuda_graphs_train_as_eager_calls_do(name):
    cuda = {"device": "cuda", "precision": "float32"}
    assert_same_training(
        *(
            small_trainer(*SETTINGS[name], SCHEDULES, cuda, {"cuda_graphs": on})
            for on in (True, False)
        )
    )


@pytest.mark.cuda
@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_a_run_with_cuda_graphs_resumes():
    settings = (*SETTINGS["three clocks"], SCHEDULES, {"device": "cuda", "cuda_graphs": True})
    whole = small_trainer(*settings, {"steps": 640, "schedule_steps": 640})
    half = small_trainer(*settings, {"steps": 320, "schedule_steps": 640})
    whole.train(progress=False)
    half.train(progress=False)
    resumed = mappo.Trainer.resume(half.run_dir, "steps=640")
    resumed.train(progress=False)
    torch.testing.assert_close(
        weights(resumed.networks), weights(whole.networks), atol=1e-4, rtol=0
    )
