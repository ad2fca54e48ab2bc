"""Continuous actions with narrow, huge, one-sided and no bounds, and what happens past bounds."""

from functools import partial
from math import erf, exp, inf, sqrt

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from mappo import Config, Policy, Trainer, UsageError
from mappo.cli.summary import overview
from mappo.inference.export import export_onnx
from mappo.models.networks import OwnModels
from mappo.training.build import build_parts
from tests.support.stored import read_stored, write_stored

SEEN = {"agent": np.zeros(1, np.float32)}
SMALL = ("rollout.envs=4", "rollout.length=32", "rollout.workers=0", "model.hidden=[8]")
SMALL += ("steps=12800", "seed=0", "threads=1", "device=cpu", "cpu_tapes=false")


class Dose(gymnasium.Env):
    """It shows a number between -1 and 1, and `pay(action, number)` is the reward."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, space, pay=lambda action, shown: 0.0):
        self.action_space, self.pay = space, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def show(self):
        self.shown = self.np_random.uniform(-1, 1)
        return np.float32([self.shown])

    def step(self, action):
        reward, self.t = float(self.pay(action, self.shown)), self.t + 1
        return self.show(), reward, self.t == 4, False, {}


def near(middle, spread):
    return lambda action, shown: -np.abs(action - middle - spread * shown).sum() / spread


def clipped_inside(action, shown):
    return near(0, 1)(action.clip(-1, 1), shown) - 1e-4 * np.square(action).sum()


def fragile(action, shown):
    assert action.max() < 100
    return action.sum()


def trainer(space, pay, *words, **own):
    return Trainer(Config.load(*SMALL, *words), env=partial(Dose, space, pay), **own)


def first_range(space, pay, *words):
    """Each measured range, as the banner gives it."""
    parts = build_parts(Config.load(*SMALL, *words), partial(Dose, space, pay), OwnModels())
    rows = [text for _, text in overview(parts) if "model.action_range" in text]
    return [text.partition("within ")[2].partition(" (")[0] for text in rows]


@pytest.mark.parametrize(
    ("space", "pay", "expected"),
    [
        (Box(-1e15, 1e15, (2,), np.float64), near(0, 1), "[-1, 1]"),
        (Box(-1e9, 1e9, (1,)), lambda *_: 0, "[-1, 1]"),
        (Box(-800, 800, (1,)), near(0, 1), "[-1, 1]"),
        (Box(-800, 800, (1,)), lambda *x: exp(2 * near(0, 1)(*x)), "[-1, 1]"),
        (Box(-800, 800, (1,)), near(0, 600), "[-800, 800]"),
        (Box(0, 1e8, (1,)), near(5e7, 2e7), "[0, 1e+08]"),
        (Box(-inf, 0, (1,)), near(-3000, 1000), "[-6000, 0]"),
        (Box(0, inf, (1,), np.int64), near(30, 10), "[0, 60]"),
        (Box(-inf, inf, (1,)), near(0, 300), "[-300, 300]"),
        (Box(-inf, inf, (1,)), clipped_inside, "[-1, 1]"),
        (Box(0, inf, (1,)), fragile, "[0, 60]"),
    ],
)
def test_the_rewards_tell_how_large_actions_should_be(space, pay, expected):
    assert first_range(space, pay) == [expected]


def test_each_box_gets_its_own_range_and_narrow_ones_keep_their_bounds():
    space = Dict(a=Box(0, inf, (1,)), b=Box(-inf, inf, (1,)), c=Box(0, 1e-3, (1,)), d=Discrete(2))

    def pay(action, shown):
        return near(300, 100)(action["a"], shown) + near(0, 1)(action["b"], shown)

    assert first_range(space, pay) == ["[0, 600]", "[-1, 1]"]
    assert first_range(space, pay, "model.action_range=null") == []


@pytest.mark.parametrize("pay", [lambda *_: 0.0, near(0, 1)])
def test_an_unbounded_task_of_ordinary_size_is_not_sent_large_actions(pay):
    sent = []
    first_range(
        Box(-inf, inf, (1,)), lambda action, shown: sent.append(action) or pay(action, shown)
    )
    assert np.abs(sent).max() <= 10


def test_a_measured_range_stays_with_the_policy_the_run_and_its_successors():
    space, pay = Box(0, inf, (1,)), near(300, 100)
    with trainer(space, pay, "run_dir=run") as first:
        next(iter(first))
        first.save()
    played = Policy.load("run").act(SEEN, deterministic=True)["agent"]
    assert played == pytest.approx(300, abs=60)

    other = near(3, 1)  # for which another range would be measured
    with Trainer.resume("run", env=partial(Dose, space, other)) as resumed:
        assert resumed.policy.act(SEEN, deterministic=True)["agent"] == played
    with trainer(space, other, "init_from=run") as successor:
        assert successor.policy.act(SEEN, deterministic=True)["agent"] == played
    with pytest.raises(UsageError, match=r"its model\.action_range is auto"):
        trainer(space, other, "init_from=run", "model.action_range=[0,5]")


def test_a_policy_from_before_ranges_were_measured_acts_between_its_bounds():
    with trainer(Box(0, 4000, (1,)), near(1, 1), "model.action_range=null") as run:
        document, tensors = read_stored(file := run.policy.save("saved"))
    del document["policy"]["model"]["action_range"]
    write_stored(file, document | {"format": 3}, tensors)
    assert Policy.load(file).act(SEEN, deterministic=True)["agent"] == pytest.approx(2000, abs=50)


def test_a_given_range_holds_in_training_in_python_and_in_onnx():
    sent, space = [], Box(np.float32([-1e9, 3]), np.float32([1e9, inf]))
    words = "model.action_range=[-2,6]", "model.log_std=1", "eval.sample=true"
    with trainer(space, lambda action, _: sent.append(action) or 0, *words) as run:
        sent.clear()
        next(iter(run))
        saved = run.policy.save("saved")
    policy = Policy.load(saved)
    session = onnxruntime.InferenceSession(str(export_onnx(saved, "out")["agent"]))
    (exported,) = session.run(["action"], {"observation": np.zeros((200, 1), np.float32)})
    for actions in (sent, [policy.act(SEEN)["agent"] for _ in range(60)], exported):
        assert (np.min(actions, 0).tolist(), np.max(actions, 0).tolist()) == ([-2, 3], [6, 6])


@pytest.mark.parametrize(
    ("text", "message"),
    [("[3,1]", "LOW below HIGH"), ("[1,2,3]", "LOW below HIGH"), ("[5,9]", "leaves no value")],
)
def test_an_empty_range_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        first_range(Box(0, 1, (1,)), near(0, 1), f"model.action_range={text}")


class PartsFromBias(nn.Module):
    """The first number has the learned deviation, and the second one of its own."""

    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(spec.features, 3)

    def forward(self, inputs, memory):
        return self.head(inputs.features)

    def choose_parts(self, outputs, inputs, choose):
        choose(0, outputs[..., :1])
        choose(1, torch.distributions.Normal(outputs[..., 1:2], outputs[..., 2:].exp()))


def after_unpaid_updates(space, means, *words, **own):
    """With no advantages, only the bonus and the penalty move a policy that starts at `means`."""
    with trainer(space, lambda *_: 0, "ppo.lr=0.03", "ppo.lr_kl=null", *words, **own) as run:
        head = run.networks.players["agent"].actor.head
        with torch.no_grad():
            head.weight.zero_().requires_grad_(False)
            head.bias.zero_()[: len(means)] = torch.tensor(means)
        metrics = [x for _, x in zip(range(8), run, strict=False)]
        return run.policy.distribution(SEEN)["agent"], metrics


@pytest.mark.parametrize("own", [{}, {"actor": PartsFromBias}])
def test_means_come_back_to_the_bounds_and_the_bonus_stops_at_their_width(own):
    space = Box(np.float32([0, 0]), np.float32([0.02, inf]))
    found, _ = after_unpaid_updates(space, [-2.5, 2.5], **own)
    assert -0.002 < found.mean[0] < 0.01, "it started at -0.015"
    assert found.mean[1] == pytest.approx(3.5), "that side has no bound"
    assert np.all(np.abs(found.std / [0.01, 1] - 1.25) < 0.35)


def test_textbook_settings_leave_means_and_deviations_alone_and_the_metric_shows_it():
    words = "ppo.bounds_penalty=0", "ppo.entropy_max_std=null"
    found, metrics = after_unpaid_updates(Box(-1, 1, (2,)), [-2.5, 0], *words)
    assert found.mean[0] == pytest.approx(-2.5) and found.std.min() > 3
    in_the_middle = 1 - erf(1 / exp(-0.5) / sqrt(2))
    assert metrics[0]["action_clipped/agent"] == pytest.approx((1 + in_the_middle) / 2, abs=0.04)
