"""MaMuJoCo by its short ids, against a plain loop over the package."""

import sys

import numpy as np
import pytest

from mappo.adapters import mamujoco
from mappo.errors import UsageError
from scripts.whole_state import WholeState
from tests.support.playing import source_of
from tests.support.trainers import default_trainer

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


def test_logged_returns_are_those_of_a_plain_loop(monkeypatch):
    kind, calls = type(mamujoco.make("HalfCheetah-2x3")), []
    keys = "rollout.envs=1", "rollout.length=35", "rollout.workers=0", "ppo.epochs=1", "replay=off"

    def noting(method):
        def noted(self, *args, **kwargs):
            calls.append((method.__name__, args, kwargs))
            return method(self, *args, **kwargs)

        return noted

    with monkeypatch.context() as patch:
        patch.setattr(kind, "reset", noting(kind.reset))
        patch.setattr(kind, "step", noting(kind.step))
        trainer = default_trainer(
            "mamujoco/HalfCheetah-2x3", *keys, "env.kwargs.max_episode_steps=10"
        )
        del calls[:-1]
        metrics = trainer.loop.step()

    env, returns = kind("HalfCheetah", "2x3", max_episode_steps=10), []
    for name, args, kwargs in calls:
        result = getattr(env, name)(*args, **kwargs)
        if name == "reset":
            returns.append(0.0)
        else:
            returns[-1] += result[1]["agent_0"]
    assert len(returns) == 4 and trainer.config.critic.input == "state"
    assert metrics["return/agent"] == pytest.approx(np.mean(returns[:-1]), abs=1e-5)


def test_the_id_says_how_the_joints_are_shared_out():
    from gymnasium_robotics.envs.multiagent_mujoco.obsk import get_parts_and_edges

    for name in mamujoco.NAMES:
        assert len(get_parts_and_edges(*name.split("-"))[0]) > 1
    for name, joints in {"Hopper-3x1": [1, 1, 1], "Hopper": [3]}.items():
        env = mamujoco.make(name)
        assert [env.action_space(agent).shape[0] for agent in env.possible_agents] == joints


@pytest.mark.parametrize(
    ("name", "kwargs", "words"),
    [
        ("HalfCheetah-3x2", {}, "Did you mean 'mamujoco/HalfCheetah-"),
        ("Hopper-3x1", {"agent_conf": "2x3"}, "agent_conf is set by the id"),
        ("Hopper-3x1", {"agent_obs": 1}, "agent_obs"),
    ],
)
def test_a_mistake_gets_its_cure(name, kwargs, words):
    with pytest.raises(UsageError, match=words):
        source_of(f"mamujoco/{name}", kwargs=kwargs)


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(UsageError, match=r"pip install gymnasium-robotics$"):
        source_of("mamujoco/Hopper-3x1")


def test_the_benchmark_of_whole_states_keeps_each_leg_an_agent_of_its_own():
    whole, split = WholeState("Ant-4x2"), mamujoco.make("Ant-4x2")
    whole.reset(seed=3), split.reset(seed=3)
    actions = {f"agent_{leg}": np.float32([leg / 4, -0.5]) for leg in range(4)}
    seen, rewards, *_ = whole.step(actions)
    assert rewards == split.step(actions)[1] and list(seen) == list(actions)
    for observation in seen.values():
        np.testing.assert_array_equal(observation, split.state())
