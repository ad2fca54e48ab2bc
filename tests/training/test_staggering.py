"""Resets are spread out, so that every update sees all phases of an episode."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import mappo
from mappo_envs import Navigation
from tests.support.capture import TapeRecorder, assert_same_training
from tests.support.runs import assert_same_run
from tests.support.trainers import default_trainer, steps, tiny
from tests.support.updates import run, weights

QUICK = ("ppo.epochs=1", "ppo.minibatches=1", "model.hidden=[4]", "threads=1", "replay=off")


class Shift(ParallelEnv):
    """Every step pays 1. With `wins`, that share of the episodes is won on its first step."""

    metadata: ClassVar[dict] = {}
    possible_agents = ("a_0", "a_1")

    def __init__(self, limit=20, wins=0.0, rivals=False):
        self.limit, self.wins = limit, wins
        self.pay = {"a_0": 1.0, "a_1": -1.0 if rivals else 1.0}

    def observation_space(self, agent):
        return Box(0, 99, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.won, self.age = np.random.default_rng(seed).random() < self.wins, 0
        self.agents = list(self.possible_agents)
        return self.each(np.float32([0])), self.each({})

    def step(self, actions):
        self.age += 1
        timed_out = self.age == self.limit
        self.agents = [] if self.won or timed_out else self.agents
        seen, infos = self.each(np.float32([self.age])), self.each({"won": self.won})
        return seen, self.pay, self.each(self.won), self.each(timed_out), infos


class Ages(mappo.Callback):
    """Notes, for each update, the steps of an episode that it saw."""

    def __init__(self):
        self.seen, self.age, self.done = [], 0, True

    def on_rollout(self, trainer, rollout):
        self.seen.append(set())
        for first, done in zip(rollout.inputs.first, rollout.done, strict=True):
            assert (first == self.done).all()
            self.age, self.done = (self.age + 1) * ~first, done.clone()
            self.seen[-1] |= set(self.age.tolist())


def trained(env, updates, *keys, callbacks=()):
    """Each update's metrics, and the steps of an episode that it saw."""
    ages, sizes = Ages(), ("rollout.envs=8", "rollout.length=6")
    with default_trainer(env, *QUICK, *sizes, *keys, callbacks=[ages, *callbacks]) as trainer:
        return [trainer.step() for _ in range(updates)], ages.seen


def logged(rows, name):
    return [x for row in rows for key, x in row.items() if key.startswith(name)]


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        ("mappo/warehouse", ["env.kwargs.max_steps=20"]),
        ("mappo/warehouse", ["env.kwargs.max_steps=20", "env.kwargs.max_inactivity_steps=50"]),
        ("mappo/recall", ["env.kwargs.delay=19", "model.memory=gru", "groups=separate"]),
        (Shift, ["rollout.workers=0", "env.reward=team"]),
        (Shift, ["rollout.workers=2"]),
        ("vmas/simple", ["env.max_steps=20"]),
        ("torchrl.envs:VmasEnv", ["env.kwargs.scenario=simple", "env.kwargs.max_steps=20"]),
        ("jaxmarl/MPE_simple_v3", ["env.kwargs.max_steps=19"]),
    ],
    ids=["lockstep", "own clocks", "terminates", "python", "workers", "vmas", "torchrl", "jax"],
)
def test_every_update_comes_to_see_all_phases_and_no_cut_episode_is_logged(env, keys):
    rows, seen = trained(env, 12, *keys)
    assert seen[0] == set(range(6))
    assert all(ages == set(range(20)) for ages in seen[7:])
    assert set(logged(rows, "episode_length/")) == {20}


def test_the_warehouse_is_spread_out_within_its_first_episode():
    seen = trained("mappo/warehouse", 9, "rollout.envs=16", "rollout.length=64")[1]
    assert seen[-1] == set(range(500))


@pytest.mark.parametrize("time_limit", ["bootstrap", "terminal"])
def test_a_cut_is_a_truncation_that_is_bootstrapped_from_its_own_last_view(time_limit):
    class Cuts(mappo.Callback):
        count = 0

        def on_advantages(self, trainer, batch):
            rollout, outcome = batch.rollout, batch.rollout.outcomes["a"]
            age = rollout.inputs.groups["a"].observation[-1, :, 0, 0] + 1
            cut = rollout.done[-1] & (age < 20)
            assert outcome.truncated[-1, cut].all() and not outcome.terminated[-1, cut].any()
            if cut.any():  # the others of this age go on, and are valued by the same observation
                (goes_on, *_) = (~cut & (age == age[cut][0])).nonzero()[:, 0]
                targets = batch.targets["a"][-1]
                torch.testing.assert_close(targets[cut], targets[goes_on].expand_as(targets[cut]))
                assert (targets[cut] != 1).all()
            self.count += int(cut.sum())

    cuts = Cuts()
    rows, _ = trained(
        Shift, 12, "rollout.workers=0", f"env.time_limit={time_limit}", callbacks=[cuts]
    )
    assert 4 < cuts.count < 8
    assert set(logged(rows, "return/")) == {20}


def test_a_league_counts_no_part_of_a_cut_episode():
    keys = "env.kwargs.rivals=true", "groups=separate", "league.past=1", "rollout.workers=0"
    rows, seen = trained(Shift, 12, *keys)
    assert seen[-1] == set(range(20))
    assert set(logged(rows, "league/return/")) == {20, -20}


@pytest.mark.parametrize("seed", range(3))
def test_the_short_episodes_beside_the_cut_ones_do_not_raise_the_curve(seed):
    keys = "env.kwargs.wins=0.05", "env.kwargs.limit=50", "env.metrics=[won]", f"seed={seed}"
    rows, seen = trained(Shift, 28, *keys, "rollout.envs=32", "rollout.workers=0")
    assert seen[-1] == set(range(50))
    assert len(logged(rows, "final/won")) > 5 and max(logged(rows, "final/won")) < 0.2


def test_the_curve_leaves_out_all_episodes_that_began_with_the_cut_ones():
    class SecondIsWon(Shift):
        steps = 0

        def step(self, actions):
            self.steps += 1
            self.won = self.steps == self.limit + 1 and self.lucky
            return super().step(actions)

        def reset(self, seed=None, options=None):
            self.lucky = seed % 2 == 0
            return super().reset(seed)

    rows, seen = trained(SecondIsWon, 12, "rollout.envs=16", "rollout.workers=0")
    assert {0, 2, 3} <= seen[3] and seen[-1] == set(range(20))
    assert set(logged(rows, "episode_length/")) == {20}


@pytest.mark.parametrize(
    "keys",
    [
        ("env.id=mappo/warehouse", "env.kwargs.max_steps=20", "model.memory=gru"),
        ("env.id=mappo/foraging", "env.kwargs.max_episode_steps=17", "env.reward=team"),
    ],
    ids=["declared", "measured"],
)
def test_a_run_that_stops_after_every_update_is_the_run_that_never_stopped(keys):
    keys, ages = (*keys, steps(8), "replay=off"), Ages()
    mappo.Trainer(tiny(*keys, "run_dir=straight")).train(progress=False)
    trainer = mappo.Trainer(tiny(*keys))
    for _ in range(7):
        with trainer:
            trainer.step()
            ages.on_rollout(trainer, trainer.loop.collector.rollout)
        trainer = mappo.Trainer.resume("run")
    trainer.train(progress=False)
    assert len(ages.seen[-1]) > 14
    assert_same_run("run", "straight")


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_tapes_and_one_graph_play_on_through_the_cuts():
    keys = "env.id=mappo/warehouse", "env.kwargs.max_steps=21", "rollout.length=6", "steps=9999"
    graphed, eager = (mappo.Trainer(tiny(*keys, "cpu_tapes=false")) for _ in range(2))
    recorder, taped = TapeRecorder(), mappo.Trainer(tiny(*keys))
    graphed.loop.replay_graphs(recorder)
    assert_same_training(graphed, eager, updates=8)
    assert recorder.graphs == 2  # the rollout and the update
    assert len(eager.loop.env.state_dict()["clock"].unique()) > 2
    run(taped, 8)
    torch.testing.assert_close(weights(taped.networks), weights(eager.networks), rtol=0, atol=0)


def test_a_task_whose_cut_returns_no_view_is_refused_before_training():
    class Forgetful(Navigation):
        env_axis = 0

        def cut_episodes(self, envs):
            super().cut_episodes(envs)

    with pytest.raises(mappo.errors.UsageError, match=r"cut_episodes.*must be a mappo\.View"):
        default_trainer(Forgetful)


class OwnNavigation(Navigation):
    """It may keep more than its parent knows of."""


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        ("mappo/navigation", ["rollout.length=25"]),
        ("mappo/navigation", ["steps=400"]),
        (OwnNavigation, []),
    ],
    ids=["whole episodes", "a short run", "a subclass"],
)
def test_otherwise_the_environments_stay_in_step(env, keys):
    rows, seen = trained(env, 5, *keys)
    assert len(seen[-1]) == (25 if "rollout.length=25" in keys else 6)
    assert sum(row["episodes"] for row in rows) >= 8
