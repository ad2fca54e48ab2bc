"""`env.reward=team` without `env.teams` shares rewards among partners, and never among rivals."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import mappo

TAG = ("tag", "env.reward=team", "seed=0", "rollout.envs=512")
SMALL = ("env.reward=team", "rollout.envs=8", "rollout.workers=0", "replay=off", "seed=0")


class Pair(ParallelEnv):
    """`pay` gives both rewards from two random numbers and the step's number."""

    def __init__(self, pay, names=("scout", "carrier")):
        self.pay, self.possible_agents = pay, list(names)

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.rng, self.age, self.agents = np.random.default_rng(seed), 0, self.possible_agents
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.age += 1
        names = self.agents
        rewards = dict(zip(names, self.pay(*self.rng.normal(size=2), self.age), strict=True))
        self.agents = [] if self.age == 8 else names
        return dict.fromkeys(names, 0), rewards, {}, dict.fromkeys(names, self.age == 8), {}


class Learned(mappo.Callback):
    outcomes = None

    def on_advantages(self, trainer, batch):
        self.outcomes = batch.rollout.outcomes


@pytest.mark.parametrize("words", [[], ["fixed.agent=random"]])
def test_chasers_and_prey_are_refused_before_the_first_update(words):
    learned = Learned()
    with (
        mappo.Trainer(mappo.Config.load(*TAG, *words), callbacks=[learned]) as trainer,
        pytest.raises(mappo.UsageError, match=r"env.teams=\{adversary: \[adversary_\*\], agent"),
    ):
        trainer.step()
    assert learned.outcomes is None


@pytest.mark.parametrize(
    ("teams", "shared"),
    [("{adversary: [adversary_*], agent: [agent_*]}", False), ('{all: ["*"]}', True)],
)
def test_the_teams_that_the_refusal_offers_are_obeyed(teams, shared):
    config = mappo.Config.load(*TAG, "replay=off", f"env.teams={teams}")
    with mappo.Trainer(config, callbacks=[learned := Learned()]) as trainer:
        trainer.step()
    assert torch.equal(*(x.reward[..., 0] for x in learned.outcomes.values())) == shared


@pytest.mark.parametrize(
    "pay",
    [
        lambda x, y, age: (x, -x),
        lambda x, y, age: (np.sign(x), -np.sign(x)) if age == 8 else (0, 0),
        lambda x, y, age: (3 * x, 0.3 * y - x),
    ],
    ids=["zero-sum", "a late winner", "general-sum"],
)
def test_rivals_with_one_name_are_refused(pay):
    config = mappo.Config.load(*SMALL)
    with (
        pytest.raises(mappo.UsageError, match="would pay opponents the same reward"),
        mappo.Trainer(config, env=lambda: Pair(pay, ("player_0", "player_1"))) as trainer,
    ):
        trainer.step()


@pytest.mark.parametrize(
    "pay",
    [
        lambda x, y, age: (x, y),
        lambda x, y, age: (-0.01, float(x > 0)),
        lambda x, y, age: (-0.1 * (y > 0), float(x > 0)),
        lambda x, y, age: (age % 2, 1 - age % 2),
    ],
    ids=["each its own", "one bears a cost", "one pays to move", "paid in turn"],
)
def test_partners_that_are_paid_separately_share(pay):
    config, learned = mappo.Config.load(*SMALL), Learned()
    with mappo.Trainer(config, env=lambda: Pair(pay), callbacks=[learned]) as trainer:
        for _ in range(2):
            trainer.step()
    assert torch.equal(learned.outcomes["scout"].reward, learned.outcomes["carrier"].reward)
