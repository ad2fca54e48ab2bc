import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import mappo
from mappo.models.networks import OwnModels
from mappo.training.build import build_parts
from mappo.trees import tree_items
from tests.support.small_envs import Echo
from tests.support.small_tasks import Churn, Match, group, numbers
from tests.support.trainers import small_trainer
from tests.support.updates import StandIn


def plan(env, *words):
    config = mappo.Config(device="cpu").replace(*words)
    return build_parts(config, env, OwnModels()).plan


@pytest.mark.parametrize(
    ("env", "words", "expected"),
    [
        (Churn, [], ("state", "none", True, True)),
        (Churn, ["critic.pool=mean"], ("observations", "mean", True, True)),
        (Match, [], ("observations", "none", False, True)),
        (Match, ["env.kwargs.agents=1"], ("local", "none", True, False)),
        (Match, ["env.kwargs.agents=9"], ("observations", "mean", True, True)),
        (None, ["env.id=mappo/spread"], ("state", "none", False, True)),
        (None, ["env.id=mpe/simple_spread-v4"], ("observations", "none", False, True)),
        (None, ["env.id=sisl/multiwalker-v10"], ("state", "none", True, True)),
        (None, ["env.id=mappo/spread", "env.kwargs.N=9"], ("observations", "mean", True, True)),
    ],
)
def test_what_auto_picks_and_that_it_says_why(env, words, expected):
    made = plan(env, *words)
    critic = made.config.critic
    assert (
        critic.input,
        critic.pool,
        critic.own_observation,
        made.config.model.agent_id,
    ) == expected
    assert {"critic.input", "critic.own_observation", "groups"} <= set(made.reasons)
    measured = "replay=off", "eval.sample=true", "model.action_range=null"  # by no plan
    assert ": auto" not in made.config.replace(*measured).to_yaml()
    assert build_parts(made.config, env, OwnModels()).plan.config == made.config


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rollout.envs=10000000", "rollout.length=100000"], r"TiB.*Lower rollout\.envs or"),
        (["critic.input=state"], "no working state"),
        (["critic.pool=mean", "critic.own_observation=false"], "no way to tell agents apart"),
        (["rollout.workers=2"], "for Python environments"),
        (["fixed.agent=random"], "nothing to train"),
        (["device=cuda:63"], "Use device=cpu"),
    ],
)
def test_what_cannot_work_is_refused(words, message):
    with pytest.raises(mappo.UsageError, match=message):
        plan(Match, *words)


def test_a_critic_of_the_users_gets_the_state_even_if_that_repeats_the_observations():
    config = mappo.Config(device="cpu").replace("env.id=mpe/simple_spread-v4")
    assert build_parts(config, None, OwnModels(critic=StandIn)).plan.config.critic.input == "state"


class Filmed(Match):
    """Its state is a picture."""

    def __init__(self, num_envs, device, side, agents=2, seen=2):
        super().__init__(num_envs, device, agents=agents)
        self.side, self.seen = side, seen
        groups = group("agent", agents, numbers(seen), Discrete(2))
        self.spec = mappo.EnvSpec(groups, Box(0, 255, (side, 4, 3), np.uint8))

    def observe(self):
        return {"agent": self.random(len(self.spec.groups["agent"].agents), self.seen)}

    def pay(self, actions):
        return actions

    def state(self):
        return (255 * self.random(self.side, 4, 3)).to(torch.uint8)


@pytest.mark.parametrize(
    ("kwargs", "critic", "expected"),
    [
        ({"side": 129}, None, "observations"),
        ({"side": 129, "agents": 1}, None, "local"),
        ({"side": 128}, None, "state"),
        ({"side": 129, "seen": 800}, None, "state"),
        ({"side": 129}, StandIn, "state"),
    ],
)
def test_the_critic_takes_smaller_observations_over_a_full_size_picture(kwargs, critic, expected):
    config = mappo.Config(device="cpu", env={"kwargs": kwargs})
    made = build_parts(config, Filmed, OwnModels(critic=critic)).plan
    assert made.config.critic.input == expected
    assert ("full-size picture" in made.reasons["critic.input"]) == (expected != "state")
    assert (made.spec.state_space is not None) == (expected == "state")


def test_an_environment_that_sets_a_thread_limit_for_itself_leaves_ours_alone(monkeypatch):
    usual = plan(Match).threads
    monkeypatch.setenv("OMP_NUM_THREADS", str(usual + 1))
    assert plan(Match).threads == usual


@pytest.mark.parametrize(
    ("agents", "words", "expected"),
    [(100, [], (16, 32)), (1000, [], (2, 32)), (1000, ["rollout.envs=16"], (16, 64))],
)
def test_a_large_team_takes_fewer_environments_and_no_shorter_rollout(agents, words, expected):
    made = plan(Match, f"env.kwargs.agents={agents}", *words)
    assert (made.envs, made.length) == expected


def test_the_default_rollout_shrinks_for_large_observations():
    usual = plan(Echo)
    screen = Echo()
    screen.observation_space = Box(0, 255, (1000, 1000, 3), np.uint8)
    screen.step = lambda action: (np.zeros((1000, 1000, 3), np.uint8), 0.0, True, False, {})
    small = plan(lambda: screen)
    assert small.envs * small.length < usual.envs * usual.length
    assert 3e6 * small.envs * small.length <= small.rollout_bytes <= 2**30


@pytest.mark.parametrize("keys", ["model.memory=none", "model.memory=lstm", "critic.actions=true"])
def test_the_estimate_of_a_rollouts_size_is_close(keys):
    trainer = small_trainer(Churn, keys, "rollout.length=20")
    stored = [x for _, x in tree_items(trainer.loop.collector.rollout) if torch.is_tensor(x)]
    assert trainer.parts.plan.rollout_bytes == pytest.approx(sum(x.nbytes for x in stored), rel=0.3)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["env.id=Pendulum-v1"], (32, 128)),  # 200 steps
        (["env.id=Pendulum-v1", "env.max_steps=3000"], (8, 512)),
        (["env.id=mamujoco/HalfCheetah-2x3"], (16, 256)),
        (["env.id=mamujoco/HalfCheetah-2x3", "rollout.length=16"], (16, 16)),
    ],
)
def test_long_episodes_take_fewer_environments_so_that_a_return_comes_early(words, expected):
    made = plan(None, "ppo.gamma=0.99", "ppo.entropy=0", *words)
    assert (made.envs, made.length) == expected


@pytest.mark.parametrize(
    ("env", "words", "expected"),
    [
        (Echo, ["steps=2e4"], (4, 64, 4, 2, 0.35)),
        (Echo, ["steps=2e5"], (16, 64, 4, 2, 0.71)),
        (Echo, ["steps=2e6"], (32, 256, 3, 8, 1)),
        (Echo, ["steps=2e4", "rollout.workers=12"], (12, 21, 4, 2, 0.35)),
        (Echo, ["steps=2e4", "rollout.envs=64"], (64, 16, 4, 2, 0.71)),
        (Match, ["steps=2e4"], (8, 32, 4, 2, 0.5)),
        (Match, ["steps=1e6"], (128, 32, 2, 8, 1)),
        (Match, ["steps=1e9"], (512, 32, 2, 8, 1)),
        (Match, ["steps=1e9", "schedule_steps=2e4"], (8, 32, 4, 2, 0.5)),
        (Match, ["ppo.epochs=7", "ppo.minibatches=3", "ppo.critic_share=2"], (128, 32, 7, 3, 2)),
    ],
)
def test_the_sizes_follow_the_budget_and_a_given_key_wins(env, words, expected):
    made = plan(env, *words)
    keys = made.config.ppo
    assert (made.envs, made.length, keys.epochs, keys.minibatches, keys.critic_share) == expected
