"""Training from CPU tapes against the plain path, and what makes a tape stand down."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mappo
from mappo.replay import tapes
from mappo.replay.playback import Playback
from mappo.replay.recording import Recording
from mappo.trees import tree_map
from tests.replay.test_graphs import SETTINGS as TASKS
from tests.replay.test_graphs import untimed
from tests.support.capture import ONCE
from tests.support.short_tasks import lasting
from tests.support.small_tasks import Churn
from tests.support.trainers import small_trainer
from tests.support.updates import run, weights
from tests.support.watching import REPLAYED, python_calls

pytestmark = pytest.mark.tapes

TAPES, PLAIN = {"cpu_tapes": True}, {"cpu_tapes": False}
MOVING = {
    "ppo.minibatches": 3,
    "ppo.lr_schedule": "linear",
    "ppo.entropy_final": 0,
    "steps": 20_000,
}
SETTINGS = TASKS | {
    "coming and going": [Churn, {"model.memory": "gru", "ppo.lr_kl": 1e-4, "ppo.epochs": 3}],
    "board, masks and turns": ["classic/connect_four-v3", {"model.activation": "relu"}],
    "the paper's": [
        "mappo/speaker_listener",
        {"model.layer_norm": True, "model.input_norm": True, "ppo.minibatches": 1},
        {"ppo.value_clip": 0.2, "ppo.huber_delta": 10, "critic.input": "local"},
    ],
    "an LSTM in bfloat16": ["mappo/spread", {"model.memory": "lstm", "precision": "bfloat16"}],
    "a KL stop": ["mappo/spread", {"ppo.target_kl": 1e-3, "ppo.epochs": 6, "groups": "separate"}],
}
THREADS = TAPES | {"threads": 2, "rollout.envs": 96, "rollout.length": 12, "model.chunk": 4}


def pair(env, *keys, **parts):
    return [small_trainer(env, MOVING, *keys, more, **parts) for more in (TAPES, PLAIN)]


def assert_same_bits(one, other, updates=4):
    assert untimed(run(one, updates)) == untimed(run(other, updates))
    torch.testing.assert_close(*(x.loop.shared_state() for x in (one, other)), rtol=0, atol=0)


def stack(space):
    return nn.Sequential(nn.Linear(space.shape[0], 12), nn.GELU(), nn.LayerNorm(12))


def shares(trainer):
    with trainer.loop.learner.replay.jobs([]) as jobs:
        return jobs.shares


@pytest.mark.parametrize("name", SETTINGS)
def test_tapes_train_to_the_same_bits_with_none_of_the_python(name, monkeypatch):
    monkeypatch.setattr(tapes, "FREE_KERNEL_CALLS", 100_000)
    replayed, plain = pair(*SETTINGS[name])
    assert_same_bits(replayed, plain)
    assert not python_calls(replayed)
    assert python_calls(plain) == REPLAYED


@pytest.mark.parametrize(("task", "episode"), [("warehouse", 2), ("foraging", 3)])
def test_a_grid_tasks_rollout_is_one_tape(task, episode):
    keys = {"env.kwargs": lasting(task, episode), "rollout.length": 2}
    replayed, plain = pair(f"mappo/{task}", keys, ONCE)
    assert_same_bits(replayed, plain)
    assert not python_calls(replayed, {"Collector.collect", "Lockstep.step"})


@pytest.mark.parametrize(("task", "episode"), [("warehouse", 7), ("recall", 5)])
def test_the_rules_are_a_tape_when_episodes_cross_rollouts(task, episode):
    keys = {"env.kwargs": lasting(task, episode), "rollout.length": 3}
    replayed, plain = pair(f"mappo/{task}", keys, ONCE)
    assert_same_bits(replayed, plain, updates=6)
    rules = {"ReplayedRules.run", "Lockstep._advance_and_observe"}
    assert not python_calls(replayed, rules)
    assert python_calls(plain, rules)


@pytest.mark.parametrize("task", ["spread", "speaker_listener", "reference", "tag", "navigation"])
def test_a_rollout_of_whole_episodes_is_one_tape_with_the_tasks_steps(task):
    replayed, plain = pair(f"mappo/{task}", {"env.kwargs.max_cycles": 4})
    assert_same_bits(replayed, plain, updates=3)
    assert not python_calls(replayed, {"Collector.collect", "Lockstep.step"})
    run(plain, 1)
    for trainer in (replayed, plain):  # a curriculum, after which episodes cross rollouts
        trainer.loop.env.length = 5
    assert_same_bits(replayed, plain, updates=5)


def test_a_stack_of_torchs_own_layers_is_taped():
    replayed, plain = pair("mappo/spread", encoder=stack)
    assert_same_bits(replayed, plain)
    assert not python_calls(replayed)


@settings(max_examples=3)
@given(st.sampled_from([2, 3, 4]), st.integers(1, 3), st.sampled_from([1, 3, 5]), st.booleans())
def test_threads_differ_from_the_plain_path_only_by_rounding(threads, minibatches, chunk, blocks):
    keys = {"threads": threads, "rollout.envs": 523, "rollout.length": 5, "model.chunk": chunk}
    keys |= {"model.memory": "gru" if chunk > 1 else "none", "ppo.minibatches": minibatches}
    keys |= {"ppo.block_steps": 700 if blocks else "auto", "ppo.lr": 1e-3, "ppo.adam_eps": 1e-2}
    replayed, plain = pair("mappo/spread", keys)
    assert shares(replayed) == threads
    for mine, theirs in zip(untimed(run(replayed, 3)), untimed(run(plain, 3)), strict=True):
        assert mine == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(*(weights(x.networks) for x in (replayed, plain)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_a_run_in_threads_resumes_bit_for_bit(memory):
    keys = ("mappo/tag", MOVING, THREADS, {"model.memory": memory, "schedule_steps": 9000})
    whole, half = (small_trainer(*keys, {"steps": 1152 * updates}) for updates in (6, 3))
    assert shares(whole) == 2
    whole.train(progress=False)
    half.train(progress=False)
    resumed = mappo.Trainer.resume(half.run_dir, f"steps={1152 * 6}")
    resumed.train(progress=False)
    assert torch.equal(weights(resumed.networks), weights(whole.networks))


class Unusual(nn.Module):
    """Has what the built-in models lack: noise, batch norm, indexing and a kept activation."""

    def __init__(self, spec):
        super().__init__()
        self.first, self.norm = nn.Linear(spec.features, 8), nn.BatchNorm1d(8)
        self.head, self.temperature, self.calls = nn.Linear(8, spec.outputs), 1.0, 0
        self.register_buffer("order", torch.arange(8).flip(0))

    def forward(self, inputs, memory):
        x = self.norm(self.first(inputs.features).flatten(0, 2)).view(*inputs.live.shape, 8)
        self.hidden = nn.functional.dropout(x[..., self.order], 0.1).tanh()
        self.calls += 1
        return self.head(self.hidden) / self.temperature


class SmallHidden(mappo.Callback):
    def actor_loss(self, batch):
        return batch.actor.hidden.square().mean(-1)


@pytest.mark.filterwarnings("ignore:The actor of group")
@pytest.mark.parametrize("threads", [1, 2])
def test_replay_all_replays_a_model_and_a_loss_term_of_ones_own(threads, monkeypatch):
    def train(*keys):
        torch.manual_seed(0)
        keys = (MOVING, THREADS, {"threads": threads, "replay": "all"}, *keys)
        trainer = small_trainer("mappo/spread", *keys, actor=Unusual, callbacks=[SmallHidden()])
        for trainer.networks.players["agent"].actor.temperature in (1.0, 2.0):
            run(trainer, 2)
        return trainer.networks.state_dict(), python_calls(trainer)

    replayed, called = train()
    assert not called
    monkeypatch.setattr(tapes, "FREE_KERNEL_CALLS", 0)  # the same shares, with nothing recorded
    plain, called = train()
    assert called == REPLAYED
    torch.testing.assert_close(replayed, plain, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The actor of group")
def test_without_replay_all_only_the_parts_that_are_built_in_are_replayed():
    trainer = small_trainer("mappo/spread", TAPES, actor=Unusual)
    run(trainer, 2)
    assert python_calls(trainer) == {"GroupPolicy.step", "ActorLearner.backward"}


def test_new_keys_count_from_the_next_update():
    trainers = pair("mappo/spread")
    assert_same_bits(*trainers, updates=3)
    for trainer in trainers:
        trainer.loop.learner.actors["agent"].config = trainer.config.replace("ppo.clip=1e-3").ppo
    assert_same_bits(*trainers, updates=2)


@pytest.mark.parametrize("threads", [1, 2])
def test_networks_that_share_weights_step_in_the_plain_order(threads):
    def trainer(tapes):
        torch.manual_seed(0)
        shared = nn.Sequential(nn.Linear(18, 12), nn.Tanh())
        keys = {
            "threads": threads,
            "cpu_tapes": tapes,
            "critic.input": "local",
            "ppo.adam_eps": 1e-2,
        }
        return small_trainer("mappo/spread", MOVING, THREADS, keys, encoder=lambda _: shared)

    trainers = trainer(True), trainer(False)
    assert shares(trainers[0]) == threads
    for each in trainers:
        run(each, 4)
    torch.testing.assert_close(*(weights(x.networks) for x in trainers), atol=1e-5, rtol=0)


def test_replacing_an_entry_of_the_rollout_is_editing_it():
    def replacing(rollout):
        outcome = rollout.outcomes["agent"]
        rollout.outcomes["agent"] = replace(outcome, reward=-outcome.reward)
        rollout.final_values["agent"] = torch.zeros_like(outcome.reward)

    def editing(rollout):
        rollout.outcomes["agent"].reward.neg_()
        rollout.final_values["agent"].zero_()

    trainers = pair("mappo/spread")
    assert_same_bits(*trainers, updates=3)
    for _ in range(2):
        trainers[0].loop.step(replacing)
        trainers[1].loop.step(editing)
    assert_same_bits(*trainers, updates=1)


def test_another_rollout_is_the_one_that_is_trained_on():
    trainers = pair("mappo/spread")
    assert_same_bits(*trainers, updates=3)
    for trainer in trainers:
        rollout = trainer.loop.collector.collect()
        other = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, rollout)
        other.outcomes["agent"].reward.neg_()
        trainer.loop.learner.update(other, trainer.loop._rates)
    assert_same_bits(*trainers, updates=2)


def through_numpy(_, advantage):
    result = torch.empty_like(advantage)
    result.numpy()[:] = advantage.numpy()
    return result


@pytest.mark.parametrize(
    ("factor", "why"),
    [
        (lambda calls, _: 1 / next(calls), "does not make the same calls"),
        (lambda _, advantage: advantage.max().item(), "depends on a tensor's values"),
        (through_numpy, "in ways that a tape cannot see"),
    ],
    ids=["counts its calls", "reads a value", "writes behind torch's back"],
)
def test_a_loss_term_that_breaks_the_promise_of_replay_all_is_run_as_written(factor, why):
    class Term(mappo.Callback):
        def __init__(self):
            self.calls = count(1)

        def actor_loss(self, batch):
            return batch.log_prob * factor(self.calls, batch.advantage)

    def train(*keys):
        once = {"ppo.epochs": 1, "ppo.minibatches": 1, "replay": "all"}
        trainer = small_trainer("mappo/spread", once, TAPES, *keys, callbacks=[Term()])
        run(trainer, 4)
        return weights(trainer.networks)

    with pytest.warns(mappo.MappoWarning, match=f"without a CPU tape.*{why}") as caught:
        assert torch.equal(train(), train(PLAIN))
    assert len(caught) == 1


def test_a_tape_that_fails_in_the_middle_of_a_run_gives_way_to_the_python(monkeypatch):
    whole, broken = (small_trainer("mappo/spread", THREADS) for _ in range(2))
    assert_same_bits(whole, broken, updates=3)
    run(whole, 2)
    monkeypatch.delattr(torch._C, "_get_graph_executor_optimize")
    with pytest.warns(mappo.MappoWarning, match="torch refuses the tape"):
        run(broken, 2)
    torch.testing.assert_close(*(weights(x.networks) for x in (whole, broken)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.memory": "gru", "model.chunk": 500, "rollout.length": 500, "rollout.envs": 4},
        {"groups": "separate", "env.kwargs.N": 50, "rollout.length": 2, "rollout.envs": 2},
    ],
    ids=["a long chunk", "50 groups"],
)
def test_what_is_recorded_at_the_start_is_bounded(keys, monkeypatch):
    noted, note = count(), Recording._note
    monkeypatch.setattr(Recording, "_note", lambda *x: (next(noted), note(*x)))
    config = mappo.Config(env={"id": "mappo/navigation"}, threads=1, ppo={"epochs": 1})
    config = config.replace(keys)
    run(mappo.Trainer(config), 1)
    assert 1000 < next(noted) < 4 * tapes.FREE_KERNEL_CALLS  # views are noted, and make no call


def test_past_that_bound_a_function_is_recorded_once_it_has_run_often(monkeypatch):
    monkeypatch.setattr(tapes, "FREE_KERNEL_CALLS", 0)
    trainer = small_trainer("mappo/navigation", TAPES, {"rollout.length": tapes.OFTEN // 2 + 10})
    assert python_calls(trainer) == REPLAYED
    run(trainer, 2)
    assert python_calls(trainer) == REPLAYED - {"GroupPolicy.step"}


OPERATIONS = [
    lambda x, y: x * 0.1 + y,
    lambda x, y: x.clone().mul_(y.T),
    lambda x, y: torch.where(x > y, x, 0.0),
    lambda x, y: x.T @ y / 4,
    lambda x, y: torch.cat([x[1:], y[:1]]),
    lambda x, y: torch.zeros_like(x).add_(y[:, 2:3]),
    lambda x, y: x.max(0).values.expand(4, 4) - torch.ones(4),
    lambda x, y: (x.long() * 3 + y.double().sum()).float(),
]


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(), st.integers()), max_size=12))
def test_any_chain_of_operations_replays_on_new_values(chain):
    def function(x, total):
        values = [x, total]
        for operation, i, j in chain:
            values.append(operation(values[i % len(values)], values[j % len(values)]).clamp(-9, 9))
        total.add_(values[len(values) // 2].clone())
        return {"last": values[-1], "corner": values[-2][1:, :2]}

    totals, generator = torch.zeros(2, 4, 4), torch.Generator().manual_seed(0)
    x = torch.zeros(4, 4)
    with Recording([x], most_calls=1000) as recording:
        result = function(x, totals[0])
    recording.finish(result)
    playback = Playback(recording, torch.UntypedStorage(0))
    totals.zero_()
    for start in range(4):
        x = torch.randn(8, 4, generator=generator)[start : start + 4]
        torch.testing.assert_close(playback([x]), function(x, totals[1]), rtol=0, atol=0)
        assert torch.equal(*totals)
