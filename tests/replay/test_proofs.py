"""Tasks built to break replay. Each must get a warning, and train as it does eagerly."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import mappo
from mappo.spec import EnvSpec
from mappo_envs.lockstep import Lockstep, team
from mappo_envs.spread import Spread
from tests.support.capture import ONCE, Tape, TapeRecorder, assert_same_training
from tests.support.processes import Process
from tests.support.trainers import small_trainer
from tests.support.updates import run


def paying(bonus, **attributes):
    """A task whose episodes fill a rollout, and which adds `bonus(task)` to each reward."""

    class Task(Spread):
        fits_cuda_graph = True

        def __init__(self, num_envs, device="cpu"):
            super().__init__(num_envs, device, max_cycles=8)
            vars(self).update({name: make(self) for name, make in attributes.items()})

        def _advance(self, actions):
            super()._advance(actions)
            self.reward["agent"].add_(bonus(self))

    return Task


def rebound_in_helper(task):
    task.helper.total = 0.9 * task.helper.total + task.reward["agent"]
    return task.helper.total


def rebound_in_list(task):
    task.past.append(task.reward["agent"].clone())
    return task.past.pop(0)


def swapped(task):
    task.trio = [*task.trio[1:], task.trio[0]]
    return task.trio[0].add_(0.1)


def zeros(task):
    return torch.zeros_like(task.reward["agent"])


class Wrapper:
    def __init__(self, task):
        self.task, self.steps = task, 0

    def __getattr__(self, name):
        return getattr(self.task, name)

    def step(self, actions):
        self.steps += 1
        step = self.task.step(actions)
        scale = 1 + (self.steps > 40)
        scaled = {k: replace(x, reward=scale * x.reward) for k, x in step.outcomes.items()}
        return replace(step, outcomes=scaled)


class Masked(Lockstep):
    """Its episodes of 6 steps do not fill a rollout of 8."""

    fits_cuda_graph = True

    def __init__(self, num_envs, device="cpu"):
        mask = torch.ones(num_envs, 2, 3, device=device)
        group = team("agent", 2, Dict(action_mask=Box(0, 1, (3,))), Discrete(3))
        seen = {"agent": {"action_mask": mask}}
        spec = EnvSpec({"agent": group})
        super().__init__(spec, num_envs, device, length=6, observation=seen, variables={})

    def _advance(self, actions):
        self.reward["agent"].copy_(actions["agent"])

    _start = _observe = render = lambda self: None


def wrapped(num_envs, device="cpu"):
    return Wrapper(Spread(num_envs, device, max_cycles=8))


class Counting(Spread):
    """It pays more long after any proof, and does not say that it fits a graph."""

    steps = 0

    def _advance(self, actions):
        super()._advance(actions)
        self.steps += 1
        self.reward["agent"].add_(float(self.steps > 40))


BREAKERS = {
    "subclass": (lambda: partial(Counting, max_cycles=8), "own class declares fits_cuda_graph"),
    "rebound in a helper": (
        lambda: paying(rebound_in_helper, helper=lambda x: SimpleNamespace(total=zeros(x))),
        "replaced by a new one",
    ),
    "rebound in a list": (
        lambda: paying(rebound_in_list, past=lambda x: [zeros(x)]),
        "replaced by a new one",
    ),
    "swapped": (
        lambda: paying(swapped, trio=lambda x: [zeros(x) for _ in range(3)]),
        "same memory",
    ),
    "read back": (
        lambda: paying(lambda x: x.reward["agent"].sum().item()),
        r"values, at .*test_proofs.py:\d+",
    ),
    "wrapper": (lambda: wrapped, "own class declares fits_cuda_graph"),
    "masks in the observation": (lambda: Masked, "a multiple of 6"),
}


@pytest.mark.parametrize("name", BREAKERS)
def test_a_task_that_breaks_replay_is_told_why_and_trains_eagerly(name):
    make, why = BREAKERS[name]
    replayed, eager = (small_trainer(make(), ONCE) for _ in range(2))
    recorder = TapeRecorder()
    with pytest.warns(mappo.MappoWarning, match=f"The rollout runs without a CUDA graph: .*{why}"):
        replayed.loop.replay_graphs(recorder)
        assert_same_training(replayed, eager, updates=8)
    assert recorder.graphs == 1  # the update's


@pytest.mark.cuda
@pytest.mark.parametrize("name", BREAKERS)
def test_a_task_that_breaks_replay_trains_eagerly_on_a_gpu(name):
    runs = ({"device": "cuda", "precision": "float32", "cuda_graphs": x} for x in (True, False))
    with pytest.warns(mappo.MappoWarning, match="The rollout runs without a CUDA graph"):
        replayed, eager = (small_trainer(BREAKERS[name][0](), keys) for keys in runs)
        assert_same_training(replayed, eager, updates=8)


@pytest.mark.parametrize("fault", ["nothing", "a tensor", "an output", "the stream"])
def test_a_replay_that_goes_wrong_is_taken_back(fault):
    replayed, eager = (small_trainer("mappo/spread", ONCE, "ppo.minibatches=2") for _ in range(2))
    loop = replayed.loop

    class Faulty(TapeRecorder):
        def record(self, function, generators):
            outputs, replay = super().record(function, generators)
            if isinstance(outputs, tuple):
                state, output = (
                    loop.collector.rollout.values["agent"],
                    outputs[2]["step_reward/agent"],
                )
            else:
                state, output = next(loop.networks.parameters()).detach(), outputs["entropy/agent"]
            draw = partial(torch.rand, 1, generator=loop.generator)
            faults = {"a tensor": state.neg_, "an output": output.neg_, "the stream": draw}
            return outputs, lambda: fault == "nothing" or (replay(), faults[fault]())

    loop.replay_graphs(Faulty())
    with pytest.warns(mappo.MappoWarning, match="gave other results") as caught:
        assert_same_training(replayed, eager, updates=5)
    assert len(caught) == 2


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize("new", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_a_change_to_the_task_between_rollouts_takes_effect(new):
    def bonus(task):
        task.scratch = task.reward["agent"] * task.helper.level  # replaced, but never read again
        return task.scratch

    task = paying(bonus, helper=lambda _: SimpleNamespace(level=0 * new))
    replayed, eager, recorder = small_trainer(task, ONCE), small_trainer(task, ONCE), TapeRecorder()
    replayed.loop.replay_graphs(recorder)
    for trainer in (replayed, eager):
        run(trainer, 4)
        trainer.envs.set_attr("helper.level", new)
    assert_same_training(replayed, eager, updates=4)
    assert recorder.graphs == 3


def test_a_wrapper_that_is_put_around_a_built_in_task_later_takes_effect():
    class Skipping(Wrapper):
        def step(self, actions):
            step = self.task.step(actions)
            return step if step.final else self.task.step(actions)

    replayed, eager = (
        small_trainer("mappo/spread", {"env.kwargs.max_cycles": 5}) for _ in range(2)
    )
    replayed.loop.replay_graphs(TapeRecorder())
    for trainer in (replayed, eager):
        run(trainer, 4)
        trainer.loop.collector.env = Skipping(trainer.loop.collector.env)
    with pytest.warns(mappo.MappoWarning, match="Skipping takes the place of an environment"):
        assert_same_training(replayed, eager, updates=5)


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_a_task_that_assigns_numbers_and_holds_odd_things_is_replayed():
    def bonus(task):
        task.paid[:, 0] = 1.0
        task.paid[task.reward["agent"] < -1] = 0.0
        return task.paid

    task = paying(bonus, paid=zeros, links=lambda _: torch.eye(3).to_sparse())
    replayed, recorder = small_trainer(task), TapeRecorder()
    replayed.loop.replay_graphs(recorder)
    assert_same_training(replayed, small_trainer(task), updates=5)
    assert recorder.graphs == 2


def test_a_capture_that_breaks_off_leaves_the_tasks_own_clock_as_it_was():
    class Short(Tape):
        def __torch_dispatch__(self, *arguments, **keywords):
            if len(self.operations) > 500:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().__torch_dispatch__(*arguments, **keywords)

    class Breaking(TapeRecorder):
        def record(self, function, generators):
            with Short():
                function()

    replayed, eager = (small_trainer(paying(lambda _: 0.0)) for _ in range(2))
    replayed.loop.replay_graphs(Breaking())
    with pytest.warns(mappo.MappoWarning, match="out of memory"):
        assert_same_training(replayed, eager, updates=5)


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_attention_that_also_returns_its_lengths_is_replayed():
    """The GPU's flash attention, with the CPU's kernel behind it."""
    aten = torch.ops.aten

    def flash(query, key, value, *_, **__):
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
        unused = (query.new_zeros(1) for _ in range(3))
        return output, sums, None, None, query.shape[2], key.shape[2], *unused

    def bonus(task):
        x = task.reward["agent"][:, None, :, None].contiguous()
        return aten._scaled_dot_product_flash_attention(x, x, x)[0][:, 0, :, 0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
        replayed, recorder = small_trainer(paying(bonus), ONCE), TapeRecorder()
        replayed.loop.replay_graphs(recorder)
        assert_same_training(replayed, small_trainer(paying(bonus), ONCE), updates=4)
    assert recorder.graphs == 2


def test_no_graph_stands_for_a_call_under_the_gpus_autocast():
    trainer = small_trainer("mappo/spread", ONCE)
    trainer.loop.replay_graphs(TapeRecorder())
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would want a GPU
    try:
        with pytest.warns(mappo.MappoWarning, match="autocast is on"):
            trainer.step()
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.cuda
def test_training_goes_on_after_a_real_capture_has_broken():
    ending = Process(break_a_capture).wait()  # it spoils the allocator of some versions of torch
    assert ending.code == 0, ending.err


def break_a_capture():
    def wait_while_capturing(task):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return 0.0

    runs = ({"device": "cuda", "precision": "float32", "cuda_graphs": x} for x in (True, False))
    replayed, eager = (small_trainer(paying(wait_while_capturing), keys) for keys in runs)
    with pytest.warns(mappo.MappoWarning, match="The rollout runs without a CUDA graph"):
        assert_same_training(replayed, eager, updates=6)


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize("length", [3, 6, 12])
def test_a_built_in_tasks_episodes_may_get_another_length(length):
    replayed, eager = (
        small_trainer("mappo/spread", ONCE, {"env.kwargs.max_cycles": 7}) for _ in range(2)
    )
    replayed.loop.replay_graphs(TapeRecorder())
    for trainer in (replayed, eager):
        run(trainer, 4)
        trainer.loop.env.length = length
    assert_same_training(replayed, eager, updates=5)


def test_a_model_that_never_gets_a_graph_is_named():
    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    for replay, why in (("all", "a model changes in Python"), ("auto", "Counting is not built in")):
        trainer = small_trainer(
            "mappo/recall", {"replay": replay}, encoder=lambda _: Counting(5, 4)
        )
        trainer.loop.replay_graphs(TapeRecorder())
        with pytest.warns(mappo.MappoWarning, match=why) as caught:
            run(trainer, 7)
        assert len(caught) == 2
