"""The shortened converter against PettingZoo's own, step for step."""

import numpy as np
import pettingzoo
import pytest
from mpe2.simple_spread.simple_spread import raw_env
from pettingzoo.utils.conversions import aec_to_parallel

from mappo.adapters.apis.converted import cut_idle_work
from tests.support.playing import source_of

MPE = [name for name in pettingzoo.parallel_registry if name.startswith("mpe/")]
CASES = [
    *((name, {}) for name in MPE),
    ("mpe/simple_reference-v3", {"continuous_actions": True}),
    ("sisl/multiwalker-v10", {"terminate_on_fall": False, "max_cycles": 120}),
    ("sisl/pursuit-v6", {"max_cycles": 5}),
    ("butterfly/knights_archers_zombies-v11", {"max_cycles": 30}),
    ("butterfly/cooperative_pong-v6", {"max_cycles": 3}),
    ("butterfly/pistonball-v6", {"max_cycles": 3, "n_pistons": 4}),
    ("classic/rps-v2", {}),
]


def episode(env):
    seen = [env.reset(seed=1)]
    for index, agent in enumerate(env.agents):
        env.action_space(agent).seed(index)
    while env.agents:
        results = env.step({agent: env.action_space(agent).sample() for agent in env.agents})
        seen.append(([dict(part) for part in results], list(env.agents)))
    return seen


@pytest.mark.parametrize(("name", "kwargs"), CASES, ids=str)
def test_an_episode_is_the_same(name, kwargs):
    quick, plain = (pettingzoo.make("parallel", name, **kwargs) for _ in range(2))
    cut_idle_work(quick)
    assert type(quick.aec_env) is not type(plain.aec_env)
    np.testing.assert_equal(episode(quick), episode(plain))


def test_a_users_environment_is_asked_for_every_observation():
    class Counting(raw_env):
        observations = 0

        def observe(self, agent):
            self.observations += 1
            return super().observe(agent)

    quick, plain = (aec_to_parallel(Counting()) for _ in range(2))
    cut_idle_work(quick)
    for env in (quick, plain):
        episode(env)
    assert quick.unwrapped.observations == plain.unwrapped.observations


@pytest.mark.parametrize("name", MPE)
def test_the_state_of_mpe2_is_the_observations_all_episode_long(name):
    assert source_of(name).state_repeats
    env = pettingzoo.make("parallel", name, max_cycles=6)
    env.reset(seed=0)
    while env.agents:
        seen = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[0]
        np.testing.assert_equal(env.state(), np.concatenate([*seen.values()]))


def test_a_users_state_is_not_taken_for_a_repeat():
    class Own(raw_env):
        pass

    assert not source_of(lambda: aec_to_parallel(Own())).state_repeats


def test_a_game_is_known_by_its_class_and_not_by_its_module():
    class Borrowed(raw_env):
        __module__ = raw_env.__module__

    assert not source_of(lambda: aec_to_parallel(Borrowed())).state_repeats
