"""Masks, odd shapes and odd numbers, through the whole trainer."""

from dataclasses import replace
from math import isfinite, nan

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import mappo
from mappo import EnvSpec
from tests.support.small_envs import Breaking, Counting
from tests.support.small_tasks import Clock, Constant, Task, group, numbers
from tests.support.trainers import small_trainer
from tests.support.updates import collect, run, weights


def finite(history):
    return all(isfinite(value) for metrics in history for value in metrics.values())


class Faulty(Clock):
    """At step 11, something of agent 1 in environment 2 is wrong."""

    spec = EnvSpec(group("agent", 2, Dict(scan=numbers(1)), Discrete(2), masked=True), numbers(1))
    length, acting = 12, True

    def at_fault(self, field):
        here = (self.age == 11) & (torch.arange(self.num_envs) == 2) & (field == self.field)
        return here[:, None] & torch.tensor([False, True])

    def observe(self):
        scan = self.each(self.age).masked_fill(self.at_fault("observation"), nan)
        return {"agent": {"scan": scan[..., None]}}

    def state(self):
        return super().state().masked_fill(self.at_fault("state")[:, 1:], nan)

    def mask(self, name):
        return ~self.at_fault("mask")[..., None].expand(-1, -1, 2)

    def pay(self, actions):
        return {"agent": torch.where(self.at_fault("reward"), nan, 1)}

    def view(self):
        view = super().view()
        slots = replace(view.groups["agent"], acting=~self.at_fault("mask") | self.acting)
        return replace(view, groups={"agent": slots})

    def step(self, actions):
        step = super().step(actions)
        return replace(step, final=None) if self.field == "final" else step


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("observation", r"agent 'agent_1', step 11 of environment 2: observation\['scan'\] is NaN"),
        ("reward", "agent 'agent_1', step 11 of environment 2: the reward is NaN"),
        ("mask", "agent 'agent_1', step 11 of environment 2: the action mask allows nothing"),
        ("state", "step 11 of environment 2: state is NaN"),
        ("final", "step 11 of environment 0: it was truncated.*TimeStep.final"),
    ],
)
@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.filterwarnings("ignore:.*so episodes restart")
def test_a_fault_is_named_and_the_last_good_update_stays(field, message, memory):
    trainer = small_trainer(Faulty, {"env.kwargs.field": field, "model.memory": memory})
    trainer.step()
    good = weights(trainer.networks)
    with pytest.raises(mappo.RunError, match=message):
        trainer.step()
    with mappo.Trainer.resume(trainer.run_dir, env=Faulty) as resumed:
        assert resumed.env_steps == 32
        assert torch.equal(weights(resumed.networks), good)


@pytest.mark.parametrize(
    ("how", "field"), [("nan", "observation"), ("reward", "reward"), ("mask", "mask")]
)
def test_a_python_environments_fault_is_named(how, field):
    with pytest.raises(mappo.MappoError, match=f"(?s)'agent_1'.*{field}.*step 7 of environment 0"):
        small_trainer(lambda: Breaking(how)).train(progress=False)


def test_an_empty_mask_is_ignored_for_an_agent_that_does_not_act():
    keys = {"env.kwargs": {"field": "mask", "acting": False}}
    assert finite(run(small_trainer(Faulty, keys), 2))


class Haystack(Task):
    spec = EnvSpec(group("agent", 3, numbers(2), Discrete(1400), masked=True))

    def observe(self):
        return {"agent": self.random(3, 2)}

    def mask(self, name):
        self.legal = self.random(3, 1400).argsort(-1) < torch.tensor([1, 2, 3])[:, None]
        return self.legal

    def pay(self, actions):
        assert self.legal.gather(2, actions["agent"][..., None]).all()
        return {"agent": actions["agent"] % 2}


@pytest.mark.parametrize("kl_penalty", [0, 0.2])
def test_few_legal_actions_among_many_with_huge_logits(kl_penalty):
    keys = {"model.head_gain": 1000, "rollout.length": 3, "ppo.kl_penalty": kl_penalty}
    history = run(small_trainer(Haystack, keys), 2)
    assert finite(history) and 0 <= history[0]["entropy/agent"] < 0.3


class Parts(Counting):
    def __init__(self, as_tuple):
        super().__init__()
        self.as_tuple = as_tuple

    def action_space(self, agent):
        return MultiDiscrete([2, 3, 4])

    def legal(self):
        return tuple(((np.arange(n) + self.t) % 2).astype(np.int8) for n in (2, 3, 4))

    def info(self, agent):
        return {"action_mask": self.legal() if self.as_tuple else np.concatenate(self.legal())}

    def step(self, actions):
        for action in actions.values():
            assert all(part[choice] for part, choice in zip(self.legal(), action, strict=True))
        return super().step(actions)


def test_a_flat_mask_and_a_tuple_of_masks_are_the_same():
    flat, parts = (small_trainer(Parts, {"env.kwargs.as_tuple": x}) for x in (False, True))
    chosen = [collect(trainer).decisions["agent"].action.discrete for trainer in (flat, parts)]
    assert torch.equal(*chosen) and len(chosen[0][..., 2].unique()) == 4
    assert torch.equal(weights(flat.networks), weights(parts.networks))


class Shaped(Counting):
    """Sees, and acts in, Boxes of any shape. `order` is that of the observation's keys."""

    def __init__(self, shape=(1,), order="ab"):
        super().__init__()
        self.box, self.order, self.pushed = Box(-9, 9, tuple(shape)), order, 0

    def observation_space(self, agent):
        return Dict(a=self.box, b=Discrete(6))

    def action_space(self, agent):
        return self.box

    def observe(self, agent):
        values = np.sin(self.t + np.arange(self.box.low.size, dtype=np.float32))
        parts = {"a": values.reshape(self.box.shape), "b": self.t}
        return {key: parts[key] for key in self.order}

    def step(self, actions):
        assert np.shape(actions["agent_0"]) == self.box.shape
        self.pushed = float(np.ravel(actions["agent_0"])[-1])
        return super().step(actions)

    def reward(self, agent):
        return self.pushed


@pytest.mark.parametrize(
    ("odd", "tidy"),
    [
        ({"shape": []}, {"shape": [1]}),
        ({"shape": [2, 1]}, {"shape": [2]}),
        ({"shape": [3, 3, 5], "order": "ba"}, {"shape": [3, 3, 5]}),
    ],
    ids=str,
)
def test_an_odd_form_trains_as_the_tidy_one_does(odd, tidy):
    keys = {"critic.input": "observations"}
    trainers = [small_trainer(Shaped, keys, {"env.kwargs": kwargs}) for kwargs in (odd, tidy)]
    for trainer in trainers:
        run(trainer, 2)
    assert torch.equal(*(weights(trainer.networks) for trainer in trainers))


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize(
    "keys",
    [
        {"env.kwargs.reward": 0},
        {"env.kwargs.reward": 1e6, "model.previous_reward": True},
        {"env.kwargs.reward": -1e6, "ppo.value_clip": 0.2, "ppo.huber_delta": 10},
        {"env.kwargs.reward": 1e6, "ppo.normalize_values": False, "ppo.max_grad_norm": None},
        {"rollout.envs": 1, "rollout.length": 1, "groups": "separate"},
        {"rollout.envs": 1, "ppo.minibatches": 100, "groups": "separate", "model.chunk": 1},
    ],
    ids=str,
)
def test_degenerate_numbers_stay_finite(keys, memory):
    trainer = small_trainer(Constant, keys, {"model.memory": memory})  # with a constant feature
    assert finite(run(trainer, 3))
    assert all(x.isfinite().all() for x in trainer.networks.state_dict().values())
