"""The suite's peer: Stable-Baselines3's PPO with its defaults, behind its `VecNormalize`."""

from functools import partial

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecMonitor,
    VecNormalize,
    sync_envs_normalization,
)

SCORING_ENVS = 10


def finish_imports() -> None:
    """The first of torch's optimisers imports its compiler, which is no part of training."""
    torch.optim.Adam([torch.zeros(1)])


def train(env_id: str, steps: int, seed: int) -> PPO:
    return PPO("MlpPolicy", _normalised(env_id, 1), seed=seed, device="cpu").learn(steps)


def mean_return(model: PPO, env_id: str, episodes: int, seed: int) -> float:
    """Of greedy play, which is the default of `evaluate_policy`, in the task's own rewards."""
    envs = _normalised(env_id, SCORING_ENVS)
    assert model.env
    sync_envs_normalization(model.env, envs)
    envs.training = False
    envs.seed(seed)
    returns, _ = evaluate_policy(model, envs, episodes, return_episode_rewards=True)
    return float(np.mean(returns))


def _normalised(env_id: str, count: int) -> VecNormalize:
    envs = VecMonitor(DummyVecEnv([partial(gymnasium.make, env_id)] * count))
    return VecNormalize(envs, norm_obs=isinstance(envs.observation_space, gymnasium.spaces.Box))
