"""A callback with no `state_dict` goes on after a resume as if it had never stopped."""

import random
import shutil
import threading
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from mappo import Callback, MappoWarning, Trainer, UsageError
from tests.support.runs import assert_same_run
from tests.support.stored import rows
from tests.support.trainers import UPDATE, steps, tiny, trained

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")
HORIZON = f"schedule_steps={4 * UPDATE}"


class Mean:
    def __init__(self):
        self.total, self.lock = np.zeros(2), threading.Lock()


class Everything(Callback):
    count = 0

    def __init__(self):
        self.phase, self.log, self.mean = "first", [], Mean()
        self.streams = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)

    def on_start(self, trainer):
        if not trainer.env_steps:
            self.anchor = trainer.networks.players["agent"].actor.head.weight.detach().clone()
        self.nets = {"agent": nn.Linear(1, 1)}
        self.optimizer = torch.optim.Adam(self.nets["agent"].parameters())

    def on_update(self, trainer, metrics):
        self.count += 1
        self.log += range(50)
        self.optimizer.zero_grad()
        self.nets["agent"](torch.ones(1)).square().sum().backward()
        self.optimizer.step()
        self.mean.total += self.streams[0].random(2) + self.streams[1].random()
        metrics |= {"count": self.count, "log": len(self.log), "first": self.phase == "first"}
        metrics |= {"net": self.nets["agent"].bias.item(), "mean": self.mean.total.sum()}
        metrics |= {"anchor": self.anchor.sum(), "own": torch.rand(1, generator=self.streams[2])}
        metrics["global"] = torch.rand(()) + np.random.rand() + random.random()
        self.phase = "later"


def test_all_that_it_keeps_outlives_two_resumes():
    trained(HORIZON, "run_dir=whole", callbacks=Everything())
    trained(HORIZON, steps(1), callbacks=Everything())
    for updates in (2, 4):
        Trainer.resume("run", steps(updates), callbacks=Everything()).train(progress=False)
    assert_same_run("run", "whole")
    assert [row["count"] for row in rows()] == [1, 2, 3, 4]


class Notes(Callback):
    def __init__(self, weight):
        self.weight, self.updates = weight, 0

    def on_start(self, trainer):
        self.began = trainer.env_steps

    def on_update(self, trainer, metrics):
        self.updates += 1


def test_a_new_argument_and_a_number_from_on_start_are_not_overwritten():
    trained(steps(2), callbacks=Notes(1))
    with pytest.warns(MappoWarning, match="and is now Notes"):
        Trainer.resume("run", steps(3), callbacks=(again := Notes(2))).train(progress=False)
    assert (again.weight, again.began, again.updates) == (2, 2 * UPDATE, 3)


def test_a_strangers_checkpoint_sets_no_attribute(monkeypatch):
    trained(steps(1), callbacks=Notes(1))
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("someone else").resolve()))
    with pytest.raises(UsageError, match=r"attributes of callbacks\.Notes"):
        Trainer.resume("run", callbacks=Notes(1))
    Trainer.resume("run", callbacks=Notes(1), trust=True).close()


class Lazy(Callback):
    def on_start(self, trainer):
        self.head = nn.LazyLinear(1)

    def on_rollout(self, trainer, rollout):
        reward = rollout.outcomes["agent"].reward
        reward.add_(torch.randn_like(reward))

    def actor_loss(self, batch):
        return self.head(batch.hidden)[..., 0].square()


def test_the_seed_reaches_a_callbacks_draws_and_leaves_the_callers_streams_alone():
    trained(callbacks=Lazy())
    torch.rand(3)
    before = torch.get_rng_state(), random.getstate()
    trained("run_dir=again", callbacks=Lazy())
    assert_same_run("run", "again")
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_what_is_changed_by_hand_after_ctrl_c_is_kept():
    stops = [KeyboardInterrupt]

    class Stops(Notes):
        def on_update(self, trainer, metrics):
            super().on_update(trainer, metrics)
            if self.updates == 2 and stops:
                raise stops.pop()

    trainer = Trainer(tiny(), callbacks=(callback := Stops(1)))
    with pytest.raises(KeyboardInterrupt):
        trainer.train(progress=False)
    assert callback.updates == 1
    callback.weight, trainer.networks.players["agent"].frozen = 5, True
    trainer.train(progress=False)
    assert (callback.weight, callback.updates) == (5, 4) and "kl/agent" not in rows()[-1]


class Planned(Callback):
    scale = 1.0

    def __init__(self, results, patience):
        self.results, self.left = results, patience
        self.windows = defaultdict(lambda: deque(maxlen=2))

    def on_start(self, trainer):
        self.plan = {"steps": trainer.config.steps, "log": str(trainer.run_dir / "log")}
        if not trainer.env_steps:
            self.scale = 0.25

    def on_rollout(self, trainer, rollout):
        self.rollout, self.trainer = rollout, trainer

    def on_update(self, trainer, metrics):
        self.results.setdefault(str(trainer.run_dir), []).append(trainer.counters.updates)
        self.windows[trainer.counters.updates].append(1)
        self.left -= 1


def test_what_on_start_makes_is_made_anew_and_what_it_made_once_is_kept():
    trained(steps(1), callbacks=Planned({}, 9))
    shutil.copytree("run", "copy")
    Trainer.resume("copy", steps(2), callbacks=(again := Planned({}, 9))).train(progress=False)
    assert again.plan == {"steps": 2 * UPDATE, "log": "copy/log"} and again.scale == 0.25
    assert (again.left, list(again.windows)) == (7, [1, 2])


def test_what_the_user_gives_anew_is_not_overwritten():
    trained(steps(1), callbacks=Planned(results := {}, 9))
    results["another run"] = [5]
    with pytest.warns(MappoWarning, match="and is now"):
        again = Planned(results, 100)
        Trainer.resume("run", steps(2), callbacks=again).train(progress=False)
    assert results == {"run": [1, 2], "another run": [5]} and again.left == 99


@pytest.mark.parametrize("make", [threading.Lock, Mean, lambda: [time.localtime()]])
def test_a_state_that_cannot_be_held_whole_is_not_restored_in_part(make):
    class Keeps(Callback):
        count = 0

        def on_update(self, trainer, metrics):
            if not self.count:
                self.thing = make()
            self.count += 1

    trained(steps(1), callbacks=Keeps())
    with pytest.warns(MappoWarning, match="starts afresh, since .* 'thing'"):
        Trainer.resume("run", steps(2), callbacks=(again := Keeps())).train(progress=False)
    assert again.count == 1 and again.thing


def test_a_method_keeps_the_state_of_its_object():
    trained(steps(1), callbacks=[Notes(1).on_update])
    again = Notes(1)
    Trainer.resume("run", steps(2), callbacks=[again.on_update]).train(progress=False)
    assert again.updates == 2
