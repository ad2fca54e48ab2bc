"""The stated memory and the refusal. `scripts/memory.py` compares the whole with real runs."""

import re
from functools import partial

import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import nn

import mappo
from mappo.cli import main
from mappo.cli.summary import overview
from mappo.models.networks import OwnModels
from mappo.run.files import pack, unpack
from mappo.system.devices import DeviceMemory
from mappo.training.build import build_parts
from mappo.training.memory_estimate import size_text
from mappo.trees import tree_items
from scripts import memory
from tests.support.processes import Process
from tests.support.small_tasks import Churn, Task, group, numbers
from tests.support.trainers import default_trainer, small_trainer
from tests.support.updates import run
from tests.support.wide_tasks import Words

SPREAD, GIB = "env.id=mappo/spread", 1 << 30


def built(*words, env=None, **own):
    return build_parts(mappo.Config(device="cpu").replace(*words), env, OwnModels(**own))


@pytest.fixture
def free(monkeypatch):
    def free(size):
        monkeypatch.setattr("mappo.training.plan.device_memory", lambda _: DeviceMemory(size, size))

    return free


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (None, [SPREAD, "model.memory=lstm", "model.hidden=[32,96,48]"]),
        (None, ["env.id=mappo/tag", "critic.pool=attention", "critic.actions=true"]),
        (None, ["env.id=mappo/tag", "critic.input=local", "model.memory=gru"]),
        (None, ["env.id=mappo/tag", "fixed.agent=random", "model.previous_action=true"]),
        (Words, ["critic.input=observations"]),
        (Words, ["critic.input=state"]),
    ],
)
def test_a_rollout_takes_the_stated_memory(env, words):
    config = mappo.Config(device="cpu").replace("rollout.envs=4", "rollout.length=40", *words)
    trainer = mappo.Trainer(config, env=env)
    assert trainer.parts.plan.rollout_bytes == pytest.approx(rollout_bytes(trainer), rel=0.05)


def rollout_bytes(trainer):
    return sum(
        x.nbytes for _, x in tree_items(trainer.loop.collector.rollout) if torch.is_tensor(x)
    )


class Cache(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.agents, self.head = len(spec.agents), nn.Linear(spec.features, spec.outputs)

    def initial_memory(self, batch):
        return torch.zeros(batch, self.agents, 64, 64)

    def forward(self, inputs, memory):
        return self.head(inputs.features), memory


def test_the_memory_of_a_users_actor_is_counted_and_shrinks_an_automatic_rollout(free):
    trainer = default_trainer("mappo/spread", "rollout.length=40", actor=Cache)
    assert 1 <= trainer.parts.plan.footprint.rollout / rollout_bytes(trainer) < 1.3
    free(GIB // 4)
    plain, cached = (built(SPREAD, "model.chunk=1", actor=x).plan for x in (None, Cache))
    assert cached.rollout_bytes <= GIB / 16 and cached.envs < plain.envs


def test_the_optimisers_are_counted_as_they_are():
    trainer = small_trainer(Churn, "model.hidden=[64,64]")
    run(trainer, 1)
    tensors = [y for x in trainer.loop.learner.learners for y in vars(x.optimizer).values()]
    held = {x.untyped_storage() for x in tensors if torch.is_tensor(x)}
    stated = trainer.parts.plan.footprint.optimisers
    assert stated == pytest.approx(sum(x.nbytes() for x in held), rel=0.02)


def stated_over_measured():
    rollout = ("rollout.envs=4", "rollout.length=2", "ppo.epochs=1", "ppo.minibatches=1")
    found = memory.measure([SPREAD, *rollout, "model.hidden=[1400,1400]", "ppo.optimizer=adam"])
    print(found["stated"] / found["measured"])


def test_a_wide_network_takes_the_stated_memory():
    ending = Process(stated_over_measured).wait()
    assert 1 / memory.TOLERANCE < float(ending.out) < memory.TOLERANCE


class Unstepped(Task):
    def __init__(self, num_envs, device, seen, actions):
        super().__init__(num_envs, device)
        self.spec = mappo.EnvSpec(group("agent", 2, seen, actions))
        self.seen = torch.zeros(num_envs, 2, *seen.shape, dtype=getattr(torch, seen.dtype.name))

    def observe(self):
        return {"agent": self.seen}

    def pay(self, actions):
        return {"agent": self.random(2)}


def spaces(seen, actions):
    return partial(Unstepped, seen=seen, actions=actions)


@pytest.mark.parametrize(
    ("env", "words", "cure"),
    [
        (None, ["model.hidden=[100000,100000]"], r"Lower model\.hidden\.$"),
        (None, ["model.memory=gru", "model.memory_size=1e5"], r"Lower model\.memory_size"),
        (None, ["rollout.envs=1e6", "rollout.length=1000"], r"Lower rollout\.envs"),
        (None, ["rollout.envs=1e5", "ppo.block_steps=1e9", "model.hidden=[9999]"], "block_steps"),
        (spaces(Discrete(10**10), Discrete(2)), [], "shrink the observations of group 'agent'"),
        (spaces(numbers(2), MultiDiscrete([10**12, 2])), [], "The actions of group 'agent' need"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(env, words, cure, free):
    free(8 * GIB)
    with pytest.raises(mappo.UsageError, match=rf"8\.0 GiB is free on cpu.*{cure}"):
        built(*([] if env else [SPREAD]), *words, env=env)


class Heavy(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.table = nn.Parameter(torch.ones(1 << 20))
        self.head = nn.Linear(spec.features, spec.outputs)

    def forward(self, inputs, memory):
        return self.head(inputs.features) * self.table[0]


class Busy(Heavy):
    def __init__(self, spec):
        super().__init__(spec)
        self.table = nn.Parameter(torch.ones(4000))

    def forward(self, inputs, memory):
        return (self.head(inputs.features)[..., None] * self.table).tanh().mean(-1)


@pytest.mark.parametrize(("actor", "cure"), [(Heavy, "your own model"), (Busy, "block_steps")])
def test_a_users_model_is_counted_once_it_is_built(actor, cure, free):
    free(GIB // 10)
    built(SPREAD)
    with pytest.raises(mappo.UsageError, match=cure):
        built(SPREAD, actor=actor)


def test_inspect_and_the_banner_state_the_whole(capsys, monkeypatch):
    monkeypatch.setattr("mappo.diagnostics.random_play.STEPS", 1)
    parts = built(SPREAD, "model.hidden=[512,512]")
    total = parts.plan.footprint.total
    assert total > 20 * sum(x.nbytes for x in parts.networks.parameters())
    assert size_text(total) in dict(overview(parts))["memory"]
    assert main(["inspect", SPREAD, "model.hidden=[512,512]", "device=cpu"]) == 0
    assert re.search(rf"Memory: about {size_text(total)}.*\n.*\n +rollout", capsys.readouterr().out)


def test_a_file_takes_tensors_that_share_memory_or_have_gaps(tmp_path):
    x = torch.arange(6.0).view(2, 3)
    tensors = {"turned": x.T, "x": x, "tied": x, "row": x[1], "wide": torch.ones(1).expand(3)}
    (tmp_path / "file").write_bytes(pack({}, tensors))
    torch.testing.assert_close(unpack(tmp_path / "file")[1], tensors)
