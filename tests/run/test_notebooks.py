"""What people do in a notebook: press stop, run a cell twice, and define classes on the spot."""

import pytest
import torch
from torch import nn

import mappo
from mappo import Trainer, UsageError
from tests.support.methods import Bonus
from tests.support.runs import PYTHON, RECURRENT, assert_same_run, logged, resume, saved
from tests.support.trainers import steps, tiny, trained


class Interrupted(Bonus):
    """Presses stop once, in a rollout's hook or between two optimiser steps."""

    def __init__(self, update=None, where=None):
        torch.manual_seed(0)
        super().__init__()
        self.stop_at, self.calls = (update, where), 0

    def on_rollout(self, trainer, rollout):
        super().on_rollout(trainer, rollout)
        self.calls = 0
        self._maybe_stop("rollout")

    def critic_loss(self, batch):
        self.calls += 1
        self._maybe_stop(self.calls)

    def _maybe_stop(self, where):
        if self.stop_at == (self.seen, where):
            self.stop_at = None
            raise KeyboardInterrupt


@pytest.mark.parametrize(("update", "where"), [(1, 2), (3, "rollout"), (3, 2)])
def test_after_ctrl_c_the_same_trainer_goes_on_as_if_it_had_not_stopped(update, where):
    trainer = Trainer(tiny(*RECURRENT), callbacks=[Interrupted(update, where)])
    networks = trainer.networks
    with pytest.raises(KeyboardInterrupt):
        trainer.train(progress=False)
    assert saved() == [update - 1]
    trainer.train(progress=False)
    trained(*RECURRENT, "run_dir=whole", callbacks=[Interrupted()])
    assert_same_run("run", "whole")
    assert trainer.networks is networks


def stopped_once(*words):
    stops = [KeyboardInterrupt]

    def stop(trainer, metrics):
        if trainer.counters.updates == 2 and stops:
            raise stops.pop()

    trainer = Trainer(tiny(*words), callbacks=[stop])
    with pytest.raises(KeyboardInterrupt):
        trainer.train(progress=False)
    return trainer


def test_after_ctrl_c_new_workers_are_started():
    trainer = stopped_once(*PYTHON, "rollout.workers=2")
    with pytest.warns(mappo.MappoWarning, match="episodes restart"):
        trainer.train(progress=False)
    assert logged() == [1, 2, 3, 4]


def test_after_ctrl_c_another_trainer_may_take_the_run_and_the_first_then_stays_closed():
    trainer = stopped_once()
    assert resume("callbacks.stop=null") == 0
    with pytest.raises(UsageError, match=r"closed\. Go on with Trainer"):
        trainer.step()
    assert logged() == [1, 2, 3, 4]


def test_a_resume_cell_that_is_run_twice_says_how_to_go_on():
    trained()
    trainer = Trainer.resume("run", steps(5))
    with pytest.raises(UsageError, match=r"in this very process.*close\(\)"):
        Trainer.resume("run", steps(5))
    trainer.close()
    Trainer.resume("run", steps(5)).train(progress=False)
    assert saved()[-1] == 5


def test_evaluate_takes_the_model_that_the_run_was_given():
    class Actor(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.head = nn.Linear(spec.features, spec.outputs)

        def forward(self, inputs, memory):
            return self.head(inputs.features)

    policy = trained(actor=Actor).policy
    expected = mappo.evaluate(policy, "env.id=mappo/spread", episodes=3).scores
    assert mappo.evaluate("run", actor=Actor, episodes=3).scores == expected
    with pytest.raises(UsageError, match="Pass the class as actor="):
        mappo.evaluate("run")
