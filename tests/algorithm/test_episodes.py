"""Logged returns against what an environment of each API really paid."""

from collections import Counter
from statistics import fmean

import gymnasium
import pytest
import torch

from mappo.algorithm.episodes import EpisodeLog
from tests.support.small_envs import Nim
from tests.support.trainers import small_trainer


def test_an_episode_is_summed_across_rollouts():
    log = EpisodeLog(envs=1, slots=2, device=torch.device("cpu"))

    def add(rewards, done):
        reward = torch.tensor(rewards, dtype=torch.float32)[:, None]
        return log.add(reward, reward != 0, torch.tensor(done, dtype=torch.bool)[:, None])

    assert not add([[1, 10], [2, 0]], [0, 0]).ended.any()
    episodes = add([[4, 0], [8, 0], [16, 30]], [1, 1, 0])
    assert episodes.returns[episodes.ended].tolist() == [[7, 10], [8, 0]]
    assert episodes.lengths[episodes.ended].tolist() == [[3, 1], [1, 0]]
    # The second slot took no part in the second episode, so it is not averaged in.
    assert episodes.means()[0][episodes.ended].tolist() == [8.5, 8]


def watched(env, ledger, paid):
    """The environment, adding what `paid(env, step's result)` gives to its episode's totals."""
    reset, step = env.reset, env.step

    def watched_reset(*args, **kwargs):
        ledger.append(Counter())
        return reset(*args, **kwargs)

    def watched_step(action):
        result = step(action)
        if action is not None:  # an AEC environment's steps for the dead pay nothing
            ledger[-1].update(paid(env, result))
        return result

    env.reset, env.step = watched_reset, watched_step
    return env


def numbered(rewards):
    return {f"agent_{i}": float(reward) for i, reward in enumerate(rewards)}


def parallel(ledger):
    env = pytest.importorskip("mpe2.simple_adversary_v3").parallel_env(max_cycles=7)
    return watched(env, ledger, lambda _, result: result[1])


def aec(ledger):
    env = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe").raw_env()
    return watched(env, ledger, lambda env, _: env.rewards)


def rllib(ledger):
    return watched(Nim(), ledger, lambda _, result: result[1])


def tuple_of_agents(ledger):
    pytest.importorskip("lbforaging")
    env = gymnasium.make("Foraging-5x5-2p-1f-v3", disable_env_checker=True)
    return watched(env.unwrapped, ledger, lambda _, result: numbered(result[1]))


def single(ledger):
    return watched(gymnasium.make("CartPole-v1"), ledger, lambda _, result: numbered([result[1]]))


def assert_logged_as_paid(trainer, ledger, updates):
    """`ledger` ends with the episode that is being played."""
    assert len(ledger) == 1
    for _ in range(updates):
        before = len(ledger) - 1
        metrics = trainer.step()
        ended = ledger[before:-1]
        for name, group in trainer.parts.plan.spec.groups.items() if ended else ():
            episodes = trainer.loop.episodes[name]
            paid = [[totals[agent] for agent in group.agents] for totals in ended]
            logged = episodes.returns[episodes.ended].tolist()
            assert logged == [pytest.approx(row, abs=1e-4) for row in paid]
            recent = ledger[-1 - metrics["episodes_averaged"] : -1]
            assert len(recent) >= len(ended) == metrics["episodes"]
            mean = fmean(totals[agent] for totals in recent for agent in group.agents)
            assert metrics[f"return/{name}"] == pytest.approx(mean, abs=1e-4)
    assert len(ledger) > 3 and any(any(totals.values()) for totals in ledger[:-1])


@pytest.mark.parametrize("make", [parallel, aec, rllib, tuple_of_agents, single])
def test_python_environments(make):
    ledger, keys = [], {"rollout.envs": 1, "rollout.length": 23}
    with small_trainer(lambda: make(ledger), keys) as trainer:
        del ledger[:-1]  # the trial episodes
        assert_logged_as_paid(trainer, ledger, 12 if make is tuple_of_agents else 5)


def test_vmas():
    vmas, ledger = pytest.importorskip("vmas"), []

    def paid(env, result):
        return {agent.name: float(x[0]) for agent, x in zip(env.agents, result[1], strict=True)}

    def make(num_envs, device):
        env = vmas.make_env("navigation", num_envs, device, max_steps=5, n_agents=2)
        return watched(env, ledger, paid)

    with small_trainer(make, {"rollout.envs": 1, "rollout.length": 8}) as trainer:
        del ledger[:-1]
        assert_logged_as_paid(trainer, ledger, 2)
