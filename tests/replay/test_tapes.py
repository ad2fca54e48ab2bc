"""Training from CPU tapes against the plain path, and what makes a tape stand down."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mappo
from mappo.algorithm import losses
from mappo.models.players import GroupPolicy
from mappo.replay import Tapes, interpreter, taped
from mappo.trees import tree_map
from tests.algorithm.small_tasks import Churn
from tests.algorithm.training import run, small_trainer, weights
from tests.replay.test_graphs import SETTINGS as TASKS
from tests.replay.test_graphs import untimed

PLAIN = {"cpu_tapes": False}
MOVING = {"ppo.minibatches": 3, "ppo.lr_schedule": "linear", "ppo.entropy_final": 0, "steps": 500}
SETTINGS = TASKS | {
    "coming and going": [Churn, {"model.memory": "gru", "ppo.lr_kl": 1e-4, "ppo.epochs": 3}],
    "board, masks and turns": ["classic/connect_four-v3", {"model.activation": "relu"}],
    "the paper's": [
        "mappo/speaker_listener",
        {"model.layer_norm": True, "model.input_norm": True, "ppo.minibatches": 1},
        {"ppo.value_clip": 0.2, "ppo.huber_delta": 10, "critic.input": "local"},
    ],
    "a KL stop": ["mappo/spread", {"ppo.target_kl": 1e-3, "ppo.epochs": 6, "groups": "separate"}],
}
LANES = {"threads": 2, "rollout.envs": 24, "rollout.length": 16, "model.chunk": 4}


def pair(env, *keys, **parts):
    return [small_trainer(env, MOVING, *keys, more, **parts) for more in ({}, PLAIN)]


def assert_same_bits(one, other, updates=4):
    assert untimed(run(one, updates)) == untimed(run(other, updates))
    torch.testing.assert_close(*(x.loop.shared_state() for x in (one, other)), rtol=0, atol=0)


def stack(space):
    return nn.Sequential(nn.Linear(space.shape[0], 12), nn.GELU(), nn.LayerNorm(12))


@pytest.fixture
def python_calls(monkeypatch):
    """Notes each call of a loss and of a policy's move."""
    calls = set()
    for owner, name in ((losses, "policy_loss"), (GroupPolicy, "step")):

        def noting(*arguments, name=name, plain=getattr(owner, name)):  # noqa: B008
            calls.add(name)
            return plain(*arguments)

        monkeypatch.setattr(owner, name, noting)
    return calls


def lanes(trainer):
    return len(trainer.loop.learner.critic.optimizer._shares)


@pytest.mark.parametrize("name", SETTINGS)
def test_tapes_train_to_the_same_bits_with_none_of_the_python(name, python_calls):
    replayed, plain = pair(*SETTINGS[name])
    assert_same_bits(replayed, plain)
    python_calls.clear()
    run(replayed, 1)
    assert not python_calls
    run(plain, 1)
    assert python_calls == {"policy_loss", "step"}


def test_a_stack_of_torchs_own_layers_is_taped(python_calls):
    replayed, plain = pair("mappo/spread", encoder=stack)
    assert_same_bits(replayed, plain)
    python_calls.clear()
    run(replayed, 1)
    assert not python_calls


def test_steps_from_python_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(taped, "program", interpreter.program)
    monkeypatch.delattr(torch._C, "_create_function_from_graph")
    with pytest.warns(mappo.MappoWarning, match="tapes are slower"):
        assert_same_bits(*pair(*SETTINGS["board, masks and turns"]))
        assert_same_bits(*pair(*SETTINGS["everything"]))


@settings(max_examples=8)
@given(st.sampled_from([2, 3, 4]), st.integers(1, 3), st.sampled_from([1, 5, 11]), st.booleans())
def test_lanes_differ_from_the_plain_path_only_by_rounding(threads, minibatches, chunk, blocks):
    keys = {"threads": threads, "rollout.envs": 131, "rollout.length": 11, "model.chunk": chunk}
    keys |= {"model.memory": "gru" if chunk > 1 else "none", "ppo.minibatches": minibatches}
    keys |= {"ppo.block_steps": 300 if blocks else "auto", "ppo.lr": 1e-3, "ppo.adam_eps": 1e-2}
    replayed, plain = pair("mappo/spread", keys)
    assert lanes(replayed) == threads
    for mine, theirs in zip(untimed(run(replayed, 3)), untimed(run(plain, 3)), strict=True):
        assert mine == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(*(weights(x.networks) for x in (replayed, plain)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_a_run_in_lanes_resumes_bit_for_bit(memory):
    keys = ("mappo/tag", MOVING, LANES, {"model.memory": memory, "schedule_steps": 5000})
    whole, half = (small_trainer(*keys, {"steps": 384 * updates}) for updates in (6, 3))
    assert lanes(whole) == 2
    whole.train(progress=False)
    half.train(progress=False)
    resumed = mappo.Trainer.resume(half.run_dir, f"steps={384 * 6}")
    resumed.train(progress=False)
    assert torch.equal(weights(resumed.networks), weights(whole.networks))


def test_a_model_of_the_users_has_its_python_run():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x)

    trainer = small_trainer("mappo/spread", encoder=lambda space: Counting(space.shape[0], 4))
    run(trainer, 3)
    before = Counting.calls
    run(trainer, 1)
    assert Counting.calls - before >= 8 + 2  # each step, and each epoch


def double_head(actor):
    actor.head.weight.data = 2 * actor.head.weight.data


@pytest.mark.parametrize(
    "change",
    [
        double_head,
        lambda actor: actor.head.weight.register_hook(torch.neg),
        lambda actor: actor.encoder.register_forward_hook(lambda _, __, x: -x),
        lambda actor: setattr(actor.encoder.module[2], "eps", 1.0),
        lambda actor: setattr(actor.encoder.module[1], "approximate", "tanh"),
        lambda actor: actor.encoder.module.__setitem__(1, nn.Tanh()),
    ],
    ids=["new memory", "gradient hook", "forward hook", "number", "word", "new layer"],
)
def test_a_change_to_a_live_model_counts_from_the_next_update(change):
    trainers = pair("mappo/spread", encoder=stack)
    assert_same_bits(*trainers, updates=3)
    for trainer in trainers:
        change(trainer.networks.players["agent"].actor)
    assert_same_bits(*trainers, updates=3)


def test_new_keys_count_from_the_next_update():
    trainers = pair("mappo/spread")
    assert_same_bits(*trainers, updates=3)
    for trainer in trainers:
        trainer.loop.learner.actors["agent"].keys = trainer.config.replace("ppo.clip=1e-3").ppo
    assert_same_bits(*trainers, updates=2)


def test_updates_without_gradients_leave_no_tape():
    trainers = pair("mappo/spread")
    with torch.no_grad():
        assert_same_bits(*trainers, updates=2)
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
        return small_trainer("mappo/spread", MOVING, LANES, keys, encoder=lambda _: shared)

    trainers = trainer(True), trainer(False)
    assert lanes(trainers[0]) == threads
    for each in trainers:
        run(each, 4)
    torch.testing.assert_close(*(weights(x.networks) for x in trainers), atol=1e-5, rtol=0)


def test_steps_come_in_the_plain_order_so_that_ranks_on_either_path_agree(monkeypatch):
    orders = []
    for trainer in pair("mappo/speaker_listener"):
        learner, order = trainer.loop.learner, []
        for each in (*learner.actors.values(), learner.critic):
            monkeypatch.setattr(each.optimizer, "accumulate", partial(note, order, each.optimizer))
        run(trainer, 1)
        orders.append(order)
    assert orders[0] == orders[1]


def note(order, optimizer, gradient, share=0):
    order.append((len(gradient), int(optimizer.steps)))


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


@pytest.mark.parametrize(
    ("factor", "why"),
    [
        (lambda calls, _: 1 / next(calls), "does not make the same calls"),
        (lambda _, advantage: advantage.max().item(), "_local_scalar_dense"),
    ],
    ids=["counts its calls", "reads a value"],
)
def test_an_edited_loss_that_a_tape_would_freeze_is_run_as_written(factor, why, monkeypatch):
    trainers, plain = (
        pair("mappo/spread", {"ppo.epochs": 1, "ppo.minibatches": 1}),
        losses.policy_loss,
    )

    def train(trainer):
        calls = count(1)
        monkeypatch.setattr(losses, "policy_loss", lambda *x: plain(*x) * factor(calls, x[1]))
        run(trainer, 4)
        return weights(trainer.networks)

    with pytest.warns(mappo.MappoWarning, match=f"without a CPU tape.*{why}") as caught:
        assert torch.equal(*map(train, trainers))
    assert len(caught) == 1


def test_models_that_keep_changing_are_not_recorded_for_ever():
    layer = nn.LeakyReLU()
    tapes = Tapes([layer])
    with pytest.warns(mappo.MappoWarning, match="change every few updates"):
        for layer.negative_slope in range(10):
            tapes.review()
    assert not tapes.review()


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
    tapes = Tapes([])
    replayed = tapes(lambda x: function(x, totals[0]))
    for _ in range(4):
        tapes.review()
        x = torch.randn(4, 4, generator=generator)
        torch.testing.assert_close(replayed(x), function(x, totals[1]), rtol=0, atol=0)
        assert torch.equal(*totals)
