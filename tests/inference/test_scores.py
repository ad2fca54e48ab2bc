"""What an evaluation reports: its mode, its metrics, and intervals that hold."""

import json
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from mappo import Config, GroupSpec, MappoWarning, Trainer, evaluate
from mappo.cli import main
from mappo.inference.intervals import mean_interval
from tests.support.games import lively_policy

HERE = "tests.inference.test_scores"


class Task(gymnasium.Env):
    observation_space, action_space = Box(-9, 9, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}


def coin(mode):
    """Plays 1 greedily, and each action about as often when it samples."""
    group = GroupSpec(("agent",), Task.observation_space, Task.action_space)
    policy = lively_policy({"agent": group}, head_gain=1e-9)
    policy.modules["agent"].actor.head.bias.data[1] = 0.01
    policy.mode = mode
    return policy


def trainer_of(env, *words):
    words = ("steps=2048", "seed=0", "threads=1", "rollout.workers=0", *words)
    return Trainer(Config.load(*words), env=env)


class Queue(Task):
    """Pays the action. Its queue is 6, 6, 6 and then 0, and `late` is given on two steps only."""

    def step(self, action):
        self.t += 1
        info = {"queue": 6 * (self.t < 4), "kpi": {"served": self.t}}
        info |= {"late": self.t} if self.t > 2 else {}
        return np.zeros(1, np.float32), float(action), self.t == 4, False, info


@pytest.mark.parametrize("stored", ["sampled", "greedy"])
@pytest.mark.parametrize(
    ("flag", "chosen"), [("", None), ("--sample", "sampled"), ("--greedy", "greedy")]
)
def test_eval_plays_the_stored_mode_unless_told_and_says_which(stored, flag, chosen, capfd):
    words = ["eval", str(coin(stored).save("coin")), f"env.id={HERE}:Queue", *flag.split()]
    mode = chosen or stored
    assert main([*words, "--json"]) == 0
    out, err = capfd.readouterr()
    found = json.loads(out)
    assert (found["mode"], found["sample"], err) == (mode, mode == "sampled", "")
    assert found["groups"]["agent"]["mean"] == pytest.approx(4 if mode == "greedy" else 2, abs=0.3)
    assert main([*words, "--episodes=2"]) == 0
    assert f"{mode} actions" in capfd.readouterr().out


def test_a_metric_is_given_at_the_last_step_and_as_its_mean_over_the_steps(capfd):
    keys = "env.metrics=[queue,kpi.served,late]"
    final, info = (
        {"queue": 0, "kpi.served": 4, "late": 4},
        {"queue": 4.5, "kpi.served": 2.5, "late": 3.5},
    )
    assert (
        main(["eval", str(coin("greedy").save("coin")), f"env.id={HERE}:Queue", keys, "--json"])
        == 0
    )
    found = json.loads(capfd.readouterr().out)
    assert (found["final"], found["info"]) == (final, info)
    with trainer_of(Queue, keys, "eval.every_steps=1") as trainer:
        metrics = trainer.step()
    assert {key: metrics[f"eval/info/{key}"] for key in info} == info


class Uneven(Task):
    """Episodes of one step at level 0 take turns with episodes of nine steps at level 1."""

    level = 0

    def reset(self, *, seed=None, options=None):
        self.level = 1 - self.level
        return super().reset()

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), 0.0, self.t > 8 * self.level, False, {"level": self.level}


def test_each_episode_weighs_the_same_in_a_metrics_mean():
    result = evaluate(coin("greedy"), "env.metrics=[level]", env=Uneven, episodes=32)
    assert result.info == {"level": 0.5}


class BothButtons(Task):
    """Ends once both actions have been taken, which greedy play never does."""

    def step(self, action):
        self.pressed = {int(action)} | (self.pressed if self.t else set())
        self.t += 1
        return np.zeros(1, np.float32), -1.0, len(self.pressed) == 2, False, {}


def test_a_task_that_greedy_play_never_ends_is_evaluated_sampled():
    rows = list(trainer_of(BothButtons, "eval.every_steps=1024"))
    assert (rows[-1]["eval/sampled"], rows[-1]["eval/unfinished"]) == (1, 0)
    assert rows[-1]["eval/return/agent"] == pytest.approx(-3, abs=1)


class SometimesStuck(BothButtons):
    def reset(self, *, seed=None, options=None):
        self.short = random.random() < 0.5
        return super().reset()

    def step(self, action):
        seen, reward, over, *rest = super().step(action)
        return seen, reward, over or self.short, *rest


def test_an_endless_evaluation_logs_no_mean_of_the_others_and_the_training_goes_on(monkeypatch):
    monkeypatch.setattr("mappo.training.periodic_evaluation.LEAST_PATIENCE", 50)
    trainer = trainer_of(SometimesStuck, "eval.every_steps=1024", "eval.sample=false")
    with pytest.warns(MappoWarning, match="greedy play did not end"):
        rows = list(trainer)
    assert trainer.finished and 0 < rows[-1]["eval/unfinished"] < 32
    assert not any(name.startswith("eval/return") for row in rows for name in row)


class World(Task):
    """Pays one normal draw, and a little for the action. It ignores the seed of `reset`."""

    def __init__(self, seed, shown=True):
        self.rng, self.shown = np.random.default_rng(seed), shown

    def reset(self, *, seed=None, options=None):
        self.luck = self.rng.normal()
        return np.float32([self.luck * self.shown]), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.luck + 0.2 * (action - 0.5), True, False, {}


@pytest.mark.parametrize("shown", [True, False])
def test_copies_that_share_their_luck_count_as_one(shown):
    with pytest.warns(MappoWarning, match=r"48 count as 3\. .*reset\(seed"):
        result = evaluate(coin("sampled"), env=partial(World, 0, shown), episodes=48)
    score = result.scores["agent"]
    rounds = np.reshape(score.returns, (3, 16)).mean(1)
    margin = 4.303 * rounds.std(ddof=1) / np.sqrt(3)
    assert (score.low, score.high) == pytest.approx((score.mean - margin, score.mean + margin))


def test_one_round_of_such_copies_is_one_episode():
    with pytest.warns(MappoWarning, match="count as 1"):
        score = evaluate(coin("greedy"), env=partial(World, 0), episodes=10).scores["agent"]
    assert (score.low, score.high) == (None, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shown", [True, False])
def test_copies_that_are_seeded_as_advised_count_in_full(shown):
    result = evaluate(coin("sampled"), env=lambda: World(random.randrange(2**31), shown))
    assert result.scores["agent"].high - result.scores["agent"].low == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda rng: rng.normal(size=100), 0),
        (lambda rng: rng.lognormal(size=100), np.exp(0.5)),
        (lambda rng: 10.0 * (rng.random(100) < 0.05), 0.5),
        (lambda rng: 1.0 * (rng.random(100) < 0.01), 0.01),
        (lambda rng: 1.0 * (rng.random(100) < 0.98), 0.98),
    ],
)
def test_the_interval_covers_the_mean_also_for_rare_successes(draw, mean):
    rng = np.random.default_rng(0)
    low, high = np.array([mean_interval(draw(rng)) for _ in range(1000)]).T
    assert ((low <= mean) & (mean <= high)).mean() >= 0.93
    assert np.median(high - low) < 5 * np.std([draw(rng).mean() for _ in range(1000)]) + 0.05
