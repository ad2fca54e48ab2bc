"""After a device-side assert nothing can be saved. The run still ends cleanly, and says so."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mappo import Callback, MappoWarning, RunError, Trainer, UsageError
from mappo.run.folder import RunFolder
from tests.run.test_failures import leftovers
from tests.support.processes import Process
from tests.support.runs import PYTHON, assert_same_run, logged, resume, saved
from tests.support.trainers import tiny, trained


class Device(TorchDispatchMode):
    """Once it has an `error`, every kernel raises that, as on a GPU after an assert."""

    error = None

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if self.error:
            raise self.error
        return function(*arguments, **keywords or {})

    @classmethod
    def _should_skip_dynamo(cls):  # which takes seconds to import
        return False

    def fail(self):
        self.error = RuntimeError("CUDA error: device-side assert triggered\nMore advice")


class Accident(Callback):
    """Happens in the third update, in the hook `when`."""

    def __init__(self, happen, when="on_rollout"):
        self.happen, self.when = happen, when

    def on_rollout(self, trainer, rollout):
        if self.when == "on_rollout" and trainer.counters.updates == 2:
            self.happen()

    def on_update(self, trainer, metrics):
        if self.when == "on_update" and trainer.counters.updates == 3:
            self.happen()


LOSS = r"Of the 56 steps that were finished, 28 are lost.* from run.checkpoints.step-0+28\."


def saved_after_one_update(*words, **code):
    trainer = Trainer(tiny("replay=off", *words), **code)
    trainer.step()
    trainer.save()
    return trainer


@pytest.mark.parametrize("when", ["on_rollout", "on_update"])
def test_the_loss_is_stated_and_the_run_resumes_exactly(when):
    device = Device()
    trainer = saved_after_one_update(callbacks=Accident(device.fail, when))
    with pytest.warns(MappoWarning, match=LOSS), pytest.raises(RuntimeError) as raised, device:
        trainer.train(progress=False)
    assert raised.value is device.error and (saved(), logged()) == ([1], [1, 2])
    with pytest.raises(UsageError, match="closed"):
        trainer.step()
    assert resume("callbacks.Accident=null") == 0
    trained("replay=off", "run_dir=whole")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("call", [Trainer.save, Trainer.close])
def test_a_failure_between_updates_is_found_by_the_next_save(call):
    device, trainer = Device(), saved_after_one_update()
    trainer.step()
    device.fail()
    with pytest.raises(RunError, match=LOSS), device:
        call(trainer)
    assert resume() == 0


def test_workers_end_and_a_run_without_a_checkpoint_is_said_to_start_over():
    before, device = leftovers(), Device()
    config = tiny(*PYTHON, "rollout.workers=1", "replay=off")
    trainer = Trainer(config, callbacks=Accident(device.fail))
    said = "56 are lost.* from its beginning"
    with pytest.warns(MappoWarning, match=said), pytest.raises(RuntimeError), device:
        trainer.train(progress=False)
    assert leftovers()[0] == before[0] and saved() == []


def train_into_an_assert():
    def index_out_of_range():
        torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]

    trainer = saved_after_one_update("device=cuda", callbacks=Accident(index_out_of_range))
    try:
        trainer.train(progress=False)
    finally:
        RunFolder(Path("run")).close()  # the lock is free


@pytest.mark.cuda
def test_a_real_device_side_assert_ends_the_run_cleanly():
    ending = Process(train_into_an_assert).wait()
    assert ending.code == 1 and "device-side assert" in ending.err, ending
    assert "28 are lost" in ending.err and "Another trainer" not in ending.err
    assert resume("device=cuda") == 0 and logged() == [1, 2, 3, 4]
