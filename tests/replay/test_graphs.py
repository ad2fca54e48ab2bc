"""Graph replay against eager calls, with a recorder that acts like a GPU's."""

import pytest
import torch

import mappo
from mappo.replay import graphs
from mappo.trees import tree_map
from tests.support.capture import (
    ONCE,
    SCHEDULES,
    SETTINGS,
    TapeRecorder,
    assert_same_training,
    untimed,
)
from tests.support.trainers import small_trainer
from tests.support.updates import run, weights


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_replaying_the_recorded_operations_trains_as_eager_calls_do(name):
    replayed, eager = (small_trainer(*SETTINGS[name], SCHEDULES) for _ in range(2))
    replayed.loop.learner.pack = False  # as wherever graphs are really used
    recorder = TapeRecorder()
    replayed.loop.replay_graphs(recorder)
    assert_same_training(replayed, eager)
    assert (recorder.graphs, recorder.replays) == (2, 2 * 8)  # the third call's replay is the proof


def test_the_automatic_length_needs_one_graph_for_its_rollouts():
    settings = ("mappo/spread", {"rollout.length": 32})
    replayed, eager, recorder = small_trainer(*settings), small_trainer(*settings), TapeRecorder()
    replayed.loop.replay_graphs(recorder)
    assert_same_training(replayed, eager, updates=6)
    assert recorder.graphs == 2
    torch.testing.assert_close(replayed.loop.episode_state(), eager.loop.episode_state())


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_rollouts_of_staggered_episodes_are_one_graph_with_no_tensor_on_another_device():
    settings = ("mappo/foraging", {"env.kwargs.max_episode_steps": 3, "rollout.length": 2}, ONCE)
    replayed, eager, recorder = small_trainer(*settings), small_trainer(*settings), TapeRecorder()
    replayed.loop.replay_graphs(recorder)
    with torch.device("meta"):
        assert_same_training(replayed, eager, updates=5)
    assert recorder.graphs == 2
    torch.testing.assert_close(replayed.loop.episode_state(), eager.loop.episode_state())


def test_a_graph_is_proved_again_from_time_to_time(monkeypatch):
    monkeypatch.setattr(graphs, "PROVE_EVERY", 4)
    replayed, eager = (small_trainer(*SETTINGS["cut episodes"]) for _ in range(2))
    replayed.loop.replay_graphs(recorder := TapeRecorder())
    assert_same_training(replayed, eager, updates=8)
    assert recorder.graphs == 4


def test_a_failed_capture_says_why_and_training_goes_on():
    class Refusing(TapeRecorder):
        def record(self, function, generators):
            raise RuntimeError("operation not permitted when stream is capturing")

    replayed, eager = (small_trainer(*SETTINGS["plain"]) for _ in range(2))
    replayed.loop.replay_graphs(Refusing())
    with pytest.warns(mappo.MappoWarning, match="without a CUDA graph: operation not permitted"):
        assert_same_training(replayed, eager, updates=4)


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
