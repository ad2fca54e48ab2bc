"""The logged means over episodes, and the checkpoint that they choose."""

from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import mappo
from mappo.run.checkpoints import Checkpoint

ONE_PASS = ("ppo.epochs=1", "ppo.minibatches=1", "model.hidden=[4]", "threads=1", "run_dir=run")


class Luck:
    """One episode in twenty is won whatever the policy does, and a win ends it early."""

    spec = mappo.EnvSpec({"a": mappo.GroupSpec(("a_0",), Box(0, 1, (1,)), Discrete(2))})
    played = None  # each episode as [first step, last step or None, return], in the order of starts

    def __init__(self, num_envs, device, limit=40, wins=0.05):
        self.num_envs, self.stream, self.limit = num_envs, torch.Generator(), limit
        self.chance = 1 - (1 - wins) ** (1 / limit)

    def view(self, first):
        slots = mappo.Slots.everyone(torch.zeros(self.num_envs, 1, 1), first[:, None])
        return mappo.View({"a": slots}, first)

    def reset(self, seed):
        self.stream.manual_seed(seed)
        self.age, self.now = torch.zeros(self.num_envs), 0
        self.open = [[0, None, 0] for _ in range(self.num_envs)]
        self.played = list(self.open)
        return self.view(self.age == 0)

    def step(self, actions):
        won = torch.rand(self.num_envs, generator=self.stream) < self.chance
        self.age, self.now = self.age + 1, self.now + 1
        end = won | (self.age == self.limit)
        self.age[end] = 0
        for env in end.nonzero()[:, 0].tolist():
            self.open[env][1:] = self.now, float(won[env])
            self.open[env] = [self.now, None, 0]
            self.played.append(self.open[env])
        over = end[:, None]
        outcome = mappo.Outcome(won[:, None].float(), over, over & False, over & False)
        return mappo.TimeStep(self.view(end), {"a": outcome}, metrics={"won": won.float()})


@pytest.mark.parametrize("seed", range(2))
def test_no_logged_value_is_that_of_the_early_winners(seed):
    config = mappo.Config.load(*ONE_PASS, f"seed={seed}", "steps=40000", "env.kwargs.limit=200")
    rows = [row for row in mappo.Trainer(config, env=Luck) if "return/a" in row]
    assert rows and max(row["return/a"] for row in rows) < 0.2
    assert all(row["final/won"] == row["return/a"] for row in rows)
    assert min(row["episode_length/a"] for row in rows) > 180


@pytest.mark.parametrize(
    ("envs", "length", "limit"), [(1, 7, 5), (6, 4, 11), (30, 9, 4), (5, 1, 3)]
)
def test_the_means_are_those_of_a_plain_list_of_episodes(envs, length, limit):
    sizes = (f"rollout.envs={envs}", f"rollout.length={length}", f"env.kwargs.limit={limit}")
    config = mappo.Config.load(*ONE_PASS, *sizes, "seed=1", "env.kwargs.wins=0.5", "replay=off")
    batches, counted = [], 0
    with mappo.Trainer(config, env=Luck) as trainer:
        for _ in range(20):
            metrics, (played,) = trainer.step(), trainer.envs.get_attr("played")
            oldest_open = min(first for first, last, _ in played if last is None)
            whole = [x for x in played if x[0] < oldest_open]
            assert metrics["episodes"] == len(whole) - counted
            if whole[counted:]:
                batches.insert(0, whole[counted:])
                counted, recent = len(whole), []
                for batch in batches:
                    steps = sum(last - first for first, last, _ in recent)
                    covers = len(recent) >= 2 * envs and steps >= metrics["env_steps"] / 10
                    recent += [] if covers or len(recent) >= 100 else batch
                assert metrics["return/a"] == pytest.approx(fmean(x[2] for x in recent))
                lengths = [last - first for first, last, _ in recent]
                assert metrics["episode_length/a"] == pytest.approx(fmean(lengths))
    assert len(batches) > 5


class Collapse(mappo.Callback):
    """From one update on, the policy plays the opposite of what it has learned."""

    def __init__(self, at):
        self.at = at

    def on_advantages(self, trainer, batch):
        if trainer.env_steps >= self.at:
            batch.advantages["agent"].neg_()
        if self.at <= trainer.env_steps < self.at + batch.rollout.done.numel():
            trainer.networks.players["agent"].actor.head.weight.data.neg_()


@pytest.mark.parametrize("keys", [["rollout.envs=32"], ["rollout.length=8", "rollout.envs=100"]])
def test_the_best_checkpoint_plays_as_well_as_its_score_says(keys):
    config = mappo.Config.load("navigation", "steps=24000", "seed=0", "threads=1", *keys)
    trainer = mappo.Trainer(config, callbacks=[Collapse(16000)])
    returns = [row["return/agent"] for row in trainer if "return/agent" in row]
    best = Path(trainer.run_dir, "checkpoints/best.safetensors")
    assert Checkpoint.read(best).counters.best == max(returns) > returns[-1] + 20
    score = mappo.evaluate(best, sample=True, episodes=200).scores["agent"].mean
    assert score == pytest.approx(max(returns), abs=0.15 * np.ptp(returns))


class Stuck(Luck):
    """Its first environment never ends an episode."""

    def step(self, actions):
        self.age[0] = 0
        return super().step(actions)


def test_one_episode_that_never_ends_holds_up_no_curve():
    sizes = ("rollout.envs=8", "rollout.length=20", "env.kwargs.limit=4", "env.kwargs.wins=0")
    with mappo.Trainer(mappo.Config.load(*ONE_PASS, *sizes), env=Stuck) as trainer:
        counted = [trainer.step()["episodes"] for _ in range(5)]
    assert counted == [0, 0, 105, 35, 35]


def test_a_run_that_is_stopped_early_logs_its_recent_episodes():
    sizes = ("rollout.envs=4", "rollout.length=10", "env.kwargs.limit=10", "env.kwargs.wins=0")
    with mappo.Trainer(mappo.Config.load(*ONE_PASS, *sizes, "steps=1e9"), env=Luck) as trainer:
        assert [trainer.step()["episodes_averaged"] for _ in range(9)][-1] == 8
