"""`Policy.act` replays a step that it has often taken. That must change nothing but its speed."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn

from mappo import GroupSpec, RunError
from mappo.acting import taped_step
from mappo.models.distribution import Distribution
from tests.support.games import lively_policy

AGENTS = ("a_0", "a_1", "a_2")
SEES = Dict(place=Box(-1, 1, (4,)), kind=Discrete(3))
DOES = Dict(move=MultiDiscrete([3, 2], start=[1, 0]), aim=Box(-np.inf, np.inf, (2,)))


class Counting(nn.Module):
    """Its outputs follow a number in Python, which no tape could see."""

    def __init__(self, spec):
        super().__init__()
        self.layer, self.seen = nn.Linear(spec.features, spec.outputs), []

    def initial_memory(self, batch):
        return torch.zeros(batch, len(AGENTS), 1)

    def forward(self, inputs, memory):
        self.seen.append(inputs.features)
        memory += inputs.first[0, ..., None] + 0.01
        return self.layer(sum(self.seen[-2:])) + memory + len(self.seen) % 3, memory


@pytest.fixture(autouse=True)
def early_tapes(monkeypatch):
    monkeypatch.setattr(taped_step, "RECORD_AFTER", 2)


def make(**keys):
    return lively_policy({"a": GroupSpec(AGENTS, SEES, DOES)}, **keys)


def play(policy, steps=40):
    """Actions of changing sets of agents, in both modes, with resets, masks and rewards."""
    rng, played = np.random.default_rng(0), []
    SEES.seed(0)
    policy.seed(0)
    for step in range(steps):
        agents = AGENTS if step % 4 else ("a_2", "a_0")
        infos = {x: {"action_mask": np.array([1, *rng.integers(2, size=3), 1])} for x in agents}
        if step % 9 == 0:
            policy.reset(["a_1"])
        seen, rewards = {x: SEES.sample() for x in agents}, {x: rng.normal() for x in agents}
        played.append(policy.act(seen, infos if step % 5 else None, step % 3 == 0, rewards=rewards))
    return played


def python_calls(policy):
    """How many distributions Python builds in ten calls, once there has been time for a tape."""
    seen, count = {x: SEES.sample() for x in AGENTS}, 0
    rewards = dict.fromkeys(AGENTS, 0.0)

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code is Distribution.__init__.__code__

    for _ in range(4):
        policy.act(seen, rewards=rewards)
    sys.setprofile(note)
    try:
        for _ in range(10):
            policy.act(seen, rewards=rewards)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"memory": "lstm", "previous_action": True, "previous_reward": True, "agent_id": True},
        {"actor": Counting, "previous_action": True},
    ],
)
def test_tapes_play_as_the_python_does(keys, monkeypatch):
    policy = make(**keys)
    taped = play(policy)
    assert python_calls(policy) == 0
    monkeypatch.setattr(taped_step, "RECORD_AFTER", 1000)
    np.testing.assert_equal(taped, play(make(**keys)))
    assert python_calls(make(**keys)) == 10


def first_layer(module):
    return module.actor.encoder.mlp[0]


CHANGES = {
    "a weight in place": lambda m: first_layer(m).weight.mul_(2),
    "its data": lambda m: setattr(first_layer(m).weight, "data", first_layer(m).weight * 2),
    "a new weight": lambda m: setattr(first_layer(m), "bias", nn.Parameter(torch.ones(16))),
    "a layer": lambda m: m.actor.encoder.mlp.__setitem__(1, nn.Sigmoid()),
    "one more layer": lambda m: m.actor.encoder.mlp.append(nn.Sigmoid()),
    "a hook": lambda m: first_layer(m).register_forward_hook(lambda *call: -call[2]),
    "a hook on the features": lambda m: m.featurizer.register_forward_hook(lambda *call: -call[2]),
    "a method": lambda m: setattr(m.actor.encoder.mlp[1], "forward", torch.sin),
    "a setting": lambda m: setattr(m.featurizer, "normalize", False),
    "the actor": lambda m: setattr(m, "actor", make(head_gain=1.0).modules["a"].actor),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_at_once(change):
    policy, seen = make(), {x: SEES.sample() for x in AGENTS}
    before = [policy.act(seen) for _ in range(4)][-1]
    with torch.no_grad():
        change(policy.modules["a"])
    expected = policy.to("cpu").act(seen)
    assert not np.array_equal(before["a_0"]["aim"], expected["a_0"]["aim"])
    np.testing.assert_equal([policy.act(seen) for _ in range(4)], [expected] * 4)


def test_an_own_memory_may_change_its_shape():
    class Growing(Counting):
        def forward(self, inputs, memory):
            self.seen.append(None)
            longer = torch.cat([memory, memory], -1) if len(self.seen) == 5 else memory
            return self.layer(inputs.features) + memory.shape[-1], longer

    policy, seen = make(actor=Growing), {x: SEES.sample() for x in AGENTS}
    aims = [policy.act(seen)["a_0"]["aim"][0] for _ in range(8)]
    assert aims == [aims[0]] * 5 + [aims[-1]] * 3 and aims[0] < aims[-1]


def test_a_taped_step_still_refuses_bad_input_and_then_moves_no_memory():
    policy, twin = make(memory="gru"), make(memory="gru")
    np.testing.assert_equal(play(policy, 12), play(twin, 12))
    seen = {x: SEES.sample() for x in AGENTS}
    with pytest.raises(RunError, match=r"'a_1'.*place.*NaN"):
        policy.act(seen | {"a_1": {"place": np.full(4, np.nan, np.float32), "kind": 0}})
    np.testing.assert_equal(policy.act(seen), twin.act(seen))


def test_copies_and_threads_do_not_share_a_tape():
    policy, seen = make(), [{x: SEES.sample() for x in AGENTS} for _ in range(60)]
    expected = [policy.act(x) for x in seen]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(policy.act, seen)), expected)
    copies = copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))
    first_layer(policy.modules["a"]).weight.data.zero_()
    for other in copies:
        np.testing.assert_equal([other.act(x) for x in seen[:5]], expected[:5])
