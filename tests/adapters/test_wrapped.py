"""Wrappers that would make training play another game than the one that is scored."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from pettingzoo.utils import BaseParallelWrapper

import mappo
from tests.support.habits import Quiz


class Target(gymnasium.Env):
    observation_space, action_space = Box(0, 3, (1,)), Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.age = int(self.np_random.integers(4)), 0
        return np.array([self.target], np.float32), {}

    def step(self, action):
        self.age += 1
        seen = np.array([self.target], np.float32)
        return seen, float(action == self.target), False, self.age == 6, {}


class Holder(gymnasium.Env):
    """A wrapper that is not called one, and has its own name for what it wraps."""

    def __init__(self, game):
        self.game = game
        self.observation_space, self.action_space = game.observation_space, game.action_space

    def reset(self, seed=None, options=None):
        return self.game.reset(seed=seed)

    def step(self, action):
        return self.game.step(action)


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total, self.seen = np.zeros(1), 0

    def observation(self, observation):
        self.total, self.seen = self.total + observation, self.seen + 1
        return (observation - self.total / self.seen).astype(np.float32)


class ScaledPay(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = {"square": np.ones(())}

    def reward(self, reward):
        self.moments["square"] = 0.9 * self.moments["square"] + 0.1 * reward**2
        return (reward + 1) / np.sqrt(self.moments["square"])


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(0)

    def observation(self, observation):
        self.noise = self.rng.normal(size=1).astype(np.float32)
        return observation + self.noise


class Tally(gymnasium.ObservationWrapper):
    """It keeps statistics, but only to look at."""

    total = np.zeros(1)

    def observation(self, observation):
        self.total = self.total + observation + 1
        return observation


def frozen(env):
    wrapper = wrappers.NormalizeObservation(env)
    wrapper.update_running_mean = False
    return wrapper


def update(env, *words):
    config = mappo.Config.load("rollout.envs=2", "rollout.length=6", "rollout.workers=0", *words)
    with mappo.Trainer(config, env=env) as trainer:
        return trainer.step()


@pytest.mark.parametrize(
    ("game", "wrap", "workers"),
    [
        (Quiz, BaseParallelWrapper, 0),
        (Quiz, BaseParallelWrapper, 1),
        (Target, lambda env: gymnasium.Wrapper(wrappers.TimeLimit(env, 9)), 0),
        (Target, Holder, 0),
    ],
)
def test_wrappers_around_one_game_are_refused(game, wrap, workers):
    one = game()
    with pytest.raises(mappo.UsageError, match=f"same object twice: one {game.__name__} "):
        update(lambda: wrap(one), f"rollout.workers={workers}")


def test_an_evaluation_does_not_step_the_game_that_is_being_trained_on():
    one = Target()
    with pytest.raises(mappo.UsageError, match="same object twice"):
        update(lambda: Holder(one), "rollout.envs=1", "eval.every_steps=1", "eval.episodes=1")


@pytest.mark.parametrize(
    "wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward, Centred, ScaledPay]
)
def test_running_statistics_in_a_wrapper_are_refused(wrapper):
    with pytest.raises(mappo.UsageError, match=f"wrapper {wrapper.__name__} .* running statistics"):
        update(lambda: wrappers.TimeLimit(wrapper(Target()), 9))


@pytest.mark.parametrize(
    "wrap",
    [
        Noisy,
        Tally,
        frozen,
        Holder,
        wrappers.RecordEpisodeStatistics,
        lambda env: wrappers.FrameStackObservation(env, 3),
    ],
)
def test_other_wrappers_with_a_state_train(wrap):
    assert update(lambda: wrap(Target()), "replay=off")["episode_length/agent"] == 6


def test_a_run_that_is_stored_still_resumes_and_plays_behind_running_statistics():
    def limited(wrap):
        return lambda: wrappers.TimeLimit(wrap(Target()), 9)

    update(limited(frozen), "run_dir=run")
    running = limited(wrappers.NormalizeObservation)
    with pytest.warns(mappo.MappoWarning, match="running statistics"):
        with mappo.Trainer.resume("run", env=running) as trainer:
            assert trainer.step()["env_steps"] == 24
        assert mappo.evaluate("run", env=running, episodes=2).scores
