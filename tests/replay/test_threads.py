import signal
import threading
import time
from functools import partial

import pytest
import torch

from mappo.replay.playback import Playback
from mappo.replay.tapes import Tapes
from mappo.replay.threads import ParallelJobs
from mappo.system.torch_state import torch_threads
from tests.algorithm.test_optimizer import optimizer_of
from tests.support.trainers import small_trainer

pytestmark = pytest.mark.tapes


def taped_steps(*weights):
    """A job for each weight, which steps it by Adam. Each has been recorded."""
    tapes, jobs = Tapes(own_code=False), []
    for weight in weights:
        jobs.append(partial(tapes.taped(optimizer_of([weight]).step, ()), 0.1))
        jobs[-1]()
    return jobs


def watch(monkeypatch, before):
    play = Playback.__call__
    monkeypatch.setattr(Playback, "__call__", lambda *x: (before(), play(*x))[1])


def test_jobs_run_side_by_side_and_divide_the_threads(monkeypatch):
    meeting, seen = threading.Barrier(2, timeout=60), []
    watch(monkeypatch, lambda: (meeting.wait(), seen.append(torch.get_num_threads())))
    jobs = taped_steps(*(torch.ones(2, requires_grad=True) for _ in range(2)))
    with torch_threads(4):
        with ParallelJobs(2, 2, 2).dividing_threads() as parallel:
            assert len(list(parallel.run(jobs))) == 2
        assert torch.get_num_threads() == 4
    assert seen == [2, 2]


def test_jobs_that_write_the_same_weight_run_in_turn(monkeypatch):
    threads, jobs = [], taped_steps(*[torch.ones(2, requires_grad=True)] * 2)
    monkeypatch.setattr(ParallelJobs, "_play", lambda *_: pytest.fail("they ran together"))
    watch(monkeypatch, lambda: threads.append(threading.current_thread()))
    list(ParallelJobs(2, 1, 2).run(jobs))
    assert threads == [threading.current_thread()] * 2


def test_ctrl_c_waits_until_no_thread_writes_weights(monkeypatch):
    meeting, interrupted, finished = threading.Barrier(2, timeout=60), threading.Event(), []

    def interrupt():
        meeting.wait()
        if threading.current_thread() is threading.main_thread():
            interrupted.set()
            signal.raise_signal(signal.SIGINT)
        interrupted.wait(60)
        time.sleep(0.05)
        finished.append(True)

    jobs = taped_steps(*(torch.ones(2, requires_grad=True) for _ in range(2)))
    watch(monkeypatch, interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), ParallelJobs(2, 1, 2).dividing_threads() as parallel:
            list(parallel.run(jobs))
    finally:
        signal.signal(signal.SIGINT, before)
    assert finished == [True]


@pytest.mark.parametrize(("length", "expected"), [(3, 1), (25, 2)])
def test_small_steps_take_one_thread_unless_the_rollout_can_be_one_tape(length, expected):
    trainer = small_trainer(
        "mappo/spread", {"threads": 2, "rollout.length": length, "ppo.lr_kl": None}
    )
    seen = {}
    trainer.step()
    trainer.networks.players["agent"].actor.register_forward_hook(
        lambda *_: seen.__setitem__(torch.is_grad_enabled(), torch.get_num_threads())
    )
    trainer.step()
    assert seen == {False: expected, True: 2}
