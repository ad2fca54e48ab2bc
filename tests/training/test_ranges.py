"""Constant, huge, infinite and tiny numbers are learnt from, under the shipped defaults."""

from math import inf, nan

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv
from torch import nn

import mappo
from mappo import EnvSpec
from mappo.cli import main
from tests.support.playing import opened, play
from tests.support.small_tasks import Task, group, numbers
from tests.support.updates import run

LARGEST = torch.finfo(torch.float32).max
SMALL = {"seed": 0, "device": "cpu", "threads": 1, "cpu_tapes": False, "rollout.workers": 0}


def trainer_of(env, kwargs, keys=None, **parts):
    # Fewer and larger steps than by default make the tests quick.
    sizes = {
        "rollout.envs": 64,
        "rollout.length": 4,
        "ppo.minibatches": 1,
        "ppo.lr": 0.01,
        "env.kwargs": kwargs,
    }
    return mappo.Trainer(mappo.Config(**SMALL | sizes | (keys or {})), env=env, **parts)


class MatrixGame(Task):
    """The observation never changes. The second of three actions pays 1."""

    def __init__(self, num_envs, device, value, width):
        super().__init__(num_envs, device, seen=torch.full((num_envs, 2, width), float(value)))
        self.spec = EnvSpec(group("agent", 2, numbers(width), Discrete(3)))

    def observe(self):
        return {"agent": self.seen}

    def pay(self, actions):
        return {"agent": actions["agent"] == 1}


@pytest.mark.parametrize(
    ("value", "width", "keys"),
    [
        (1, 2, {"model.agent_id": False}),
        (0, 1, {"model.agent_id": False}),
        (7, 100, {"model.agent_id": False}),
        (0, 2, {"model.agent_id": True}),
        (1, 2, {"model.agent_id": False, "model.memory": "gru"}),
    ],
    ids=str,
)
def test_a_constant_observation_is_no_obstacle(value, width, keys):
    trainer = trainer_of(MatrixGame, {"value": value, "width": width}, keys)
    updates = 10 if "model.memory" in keys else 9  # a slow gate lets less of its input through
    assert run(trainer, updates)[-1]["return/agent"] > 0.9


def test_a_constant_observation_reaches_the_critics_hidden_layers():
    trainer = trainer_of(MatrixGame, {"value": 1, "width": 2}, {"critic.input": "local"})
    last_layer = trainer.networks.critic.encoders["agent"].mlp[3].weight
    before = last_layer.detach().clone()
    run(trainer, 1)
    assert not torch.equal(last_layer, before)


class Reading(Task):
    """Both agents see one of `readings`, which is also the state. Naming it pays `reward`."""

    length, reward = 2, 1.0

    def __init__(self, num_envs, device, readings, dtype="float32", low=-inf, high=inf, **more):
        super().__init__(num_envs, device, **more)
        self.readings = torch.tensor([float(x) for x in readings], dtype=getattr(torch, dtype))
        space = Dict(
            scan=Box(np.array([low, -inf], dtype), np.array([high, inf], dtype), None, dtype)
        )
        self.spec = EnvSpec(group("agent", 2, space, Discrete(len(readings))), space)

    def observe(self):
        self.which = (self.random() * len(self.readings)).long()
        return {"agent": {"scan": self.state()["scan"][:, None].expand(-1, 2, -1)}}

    def state(self):
        return {"scan": nn.functional.pad(self.readings[self.which, None], (0, 1))}

    def pay(self, actions):
        return {"agent": self.reward * (actions["agent"] == self.each(self.which))}


def reading_trainer(readings, keys=None, encoder=None, **kwargs):
    def task(num_envs, device):
        return Reading(num_envs, device, readings, **kwargs)

    return trainer_of(task, {}, keys, encoder=encoder)


@pytest.mark.parametrize(
    ("readings", "kwargs"),
    [
        ([1, 2, 1e20], {}),
        ([-LARGEST, 0, LARGEST], {}),
        ([1e20, 2e20, 3e20], {}),
        ([1, 2, 1e300], {"dtype": "float64"}),
        ([1, 2, inf], {"low": 0}),
        ([-inf, 0, inf], {}),
        ([1e-9, 2e-9, 3e-9], {}),
        ([1, 2, 3], {"reward": 1e-9}),
        ([1, 2, 3], {"reward": 1e20}),
    ],
    ids=str,
)
def test_numbers_of_any_size_are_learnt_from(readings, kwargs):
    trainer = reading_trainer(readings, **kwargs)
    # Telling only one of the three readings from the others would earn 2 / 3.
    assert run(trainer, 9)[-1]["step_reward/agent"] > 0.8 * kwargs.get("reward", 1)
    states = {"scan": torch.tensor([[x, 0] for x in readings], dtype=torch.float64)}
    seen_by_critic = trainer.networks.state(states, torch.ones(3, dtype=torch.bool))[:, 0]
    assert (seen_by_critic.diff() > 0.5).all()


@pytest.mark.parametrize(
    ("reading", "bounds"),
    [(nan, {}), (nan, {"low": 0}), (-inf, {"low": 0}), (inf, {"high": 9})],
    ids=str,
)
def test_a_task_may_not_return_nan_or_an_infinity_outside_its_box(reading, bounds):
    with pytest.raises(mappo.RunError, match=r"state\['scan'\] is NaN or infinite. Fix it"):
        run(reading_trainer([1, reading], **bounds), 1)


class Encoder(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit, self.layers = limit, nn.Sequential(nn.Linear(2, 8), nn.ReLU())

    def forward(self, observation):
        return self.layers(observation["scan"].clamp(max=self.limit))


def test_a_model_that_cannot_take_a_raw_infinity_is_told_the_field():
    keys = {"critic.input": "local"}
    run(reading_trainer([1, inf], keys, Encoder(limit=5)), 1)
    for trainer in (
        reading_trainer([1, inf], keys, Encoder(limit=inf)),
        reading_trainer([1, inf], keys | {"model.normalize_observations": False}),
    ):
        with pytest.raises(mappo.RunError, match=r"observation\['scan'\] is infinite.*Clamp it"):
            run(trainer, 1)


class Lidar(ParallelEnv):
    """One agent reads 1, 2 or `far`, and is paid `reward` for saying which."""

    possible_agents = ("robot",)
    state_space = Box(np.float32([0, 0]), np.float32([inf, 9]))

    def __init__(self, far="inf", beam=0, reward=1):
        self.far, self.beam, self.reward = float(far), beam, float(reward)

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return Discrete(3)

    def state(self):
        return np.roll(np.float32([(1, 2, self.far)[self.which], 0]), self.beam)

    def reset(self, seed=None, options=None):
        self.agents, self.which = ["robot"], seed % 3
        return {"robot": self.state()}, {"robot": {}}

    def step(self, actions):
        self.agents, reward = [], self.reward if actions["robot"] == self.which else 0
        flags = {"robot": True}, {"robot": False}
        return {"robot": self.state()}, {"robot": reward}, *flags, {"robot": {}}


LIDAR = f"env.id={__file__}:Lidar"


def test_infinity_goes_from_a_worker_to_a_saved_policy():
    keys = {"rollout.envs": 32, "rollout.length": 8, "rollout.workers": 1, "steps": 1280}
    trainer = mappo.Trainer(mappo.Config(**SMALL | keys), env=Lidar)
    trainer.train(progress=False)
    policy, seen = mappo.Policy.load(trainer.run_dir), np.float32([[1, 0], [2, 0], [inf, 0]])
    assert [policy.act({"robot": x}, deterministic=True)["robot"] for x in seen] == [0, 1, 2]
    for wrong in ([-inf, 0], [0, inf], [nan, 0]):
        with pytest.raises(mappo.RunError, match="observation: every number must be finite"):
            policy.act({"robot": np.float32(wrong)})
    assert mappo.evaluate(trainer.run_dir, env=Lidar, episodes=12).scores["robot"].mean == 1


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"far": "nan"}, "every number must be finite, but .* NaN"),
        ({"far": "-inf"}, "every number must be finite, but .* infinity"),
        ({"beam": 1}, "every number must be finite, but .* infinity"),
        ({"reward": "inf"}, "reward: every number must be finite, but .* infinity"),
    ],
    ids=str,
)
def test_a_python_environment_may_return_no_other_infinity(kwargs, message):
    with pytest.raises(mappo.RunError, match=message):
        run(trainer_of(Lidar, kwargs), 1)


@pytest.mark.parametrize(
    ("beam", "status", "words"), [(0, 0, "a reading of size inf"), (1, 2, "must be finite")]
)
def test_inspect_notes_an_infinity_inside_its_box_and_refuses_one_outside(
    beam, status, words, capsys
):
    assert main(["inspect", LIDAR, f"env.kwargs.beam={beam}", "threads=1"]) == status
    assert words in " ".join(capsys.readouterr().out.split())


def test_vmas_may_observe_infinity_but_not_nan(monkeypatch):
    pytest.importorskip("vmas")
    with opened("vmas/balance", envs=2) as batch:
        scenario = batch._env.scenario
        observe = scenario.observation
        monkeypatch.setattr(scenario, "observation", lambda agent: observe(agent) + inf)
        assert play(batch, 1)[1][0].view.groups["agent"].observation.isinf().all()
        monkeypatch.setattr(scenario, "observation", lambda agent: observe(agent) + nan)
        with pytest.raises(mappo.RunError, match=r"observation: .* NaN"):
            play(batch, 1)
