"""compile=true. Most tests trace as inductor would, but skip its slow generation of code."""

import pytest
import torch
from torch import nn

import mappo
from mappo.replay.compiled import CompiledReplay, Fused
from mappo.trees import named_leaves
from mappo_envs import TASKS
from tests.support.capture import SCHEDULES, SETTINGS, TapeRecorder, assert_same_training
from tests.support.short_tasks import lasting
from tests.support.trainers import small_trainer
from tests.support.updates import run

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")


def compiling(*settings, backend="aot_eager", **parts):
    trainer = small_trainer(*settings, {"compile": True}, **parts)
    trainer.loop.collector.replay.backend = backend
    return trainer


def traced(names):
    """A backend that runs each trace as it is, and notes that there was one."""
    return lambda graph, inputs: names.append(graph) or graph


def test_a_compiled_run_trains_as_the_plain_one_does_also_inside_graphs():
    settings = (*SETTINGS["cut episodes"], {"model.chunk": 2, "ppo.epochs": 1})
    compiled, recorder = compiling(*settings), TapeRecorder()
    compiled.loop.replay_graphs(recorder)
    assert_same_training(compiled, small_trainer(*settings), updates=5)
    assert recorder.graphs == 2


def test_acting_valuing_and_the_losses_trace_whole_and_only_once():
    settings, traces = (*SETTINGS["everything"], SCHEDULES, {"model.chunk": 2}), []
    compiled, plain = compiling(*settings, backend=traced(traces)), small_trainer(*settings)
    assert_same_training(compiled, plain, updates=1)
    first = len(traces)
    assert_same_training(compiled, plain, updates=2)
    assert len(traces) == first >= 2 + 2 + 1 + 3  # the task, two actors, the critic and the losses


def test_a_critic_with_a_further_value_head_traces_whole():
    class Head(mappo.Callback):
        value_heads = ("cost",)

        def on_rollout(self, trainer, rollout):
            rollout.extras["agent"]["cost"] = -rollout.outcomes["agent"].reward

    traces = []
    compiling("mappo/recall", {"ppo.epochs": 1}, backend=traced(traces), callbacks=[Head()]).step()
    assert traces  # and nothing has warned that it runs as written


@pytest.mark.parametrize("name", TASKS)
def test_each_task_traces_whole(name):
    length, traces = lasting(name, 3), []
    task, plain = (TASKS[name](2, **length) for _ in range(2))
    views = [x.reset(0) for x in (task, plain)]
    draw = {k: torch.as_tensor(x.action_space.sample()) for k, x in task.spec.groups.items()}
    actions = {k: x.expand(*views[0].groups[k].live.shape, *x.shape) for k, x in draw.items()}
    with task.clock_for_replay(4, CompiledReplay(False, traced(traces))).rollout():
        for _ in range(4):
            steps = [x.step(actions) for x in (task, plain)]
    assert len(traces) == 2
    torch.testing.assert_close(*(named_leaves(x.view) for x in steps))
    torch.testing.assert_close(task.state_dict(), plain.state_dict())


def test_a_model_that_cannot_be_traced_runs_as_written():
    class Branching(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layer = nn.Linear(space.shape[0], 4)

        def forward(self, x):
            return self.layer(x) if x.sum() > 0 else -self.layer(x)

    settings = ("mappo/recall", {"replay": "all"})
    compiled = compiling(*settings, backend="eager", encoder=Branching)
    with pytest.warns(mappo.MappoWarning, match="runs as written, since torch.compile failed"):
        assert_same_training(compiled, small_trainer(*settings, encoder=Branching), updates=2)


def test_an_error_in_compiled_code_is_raised_as_the_code_raises_it():
    def fails(x):
        raise KeyError("mine")

    with pytest.warns(mappo.MappoWarning), pytest.raises(KeyError, match="mine"):
        Fused(fails, "eager")(torch.ones(1))


def test_replay_off_compiles_nothing():
    trainer = small_trainer("mappo/recall", {"compile": True, "replay": "off"})
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(trainer, 1)[0]["optimizer_steps"] == 2
