import threading
import time

import pytest
import torch

from mappo.replay.lanes import run_jobs
from mappo.system import threads


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_a_job_goes_on_only_when_all_its_tasks_are_done(lanes):
    def job(done, width):
        for stage in range(50):
            yield [lambda lane, stage=stage: done.append(stage)] * width
            assert done.count(stage) == width

    logs = {width: [] for width in (1, 2, 5)}
    run_jobs([job(done, width) for width, done in logs.items()], lanes)
    assert logs == {width: sorted([*range(50)] * width) for width in logs}


def test_lanes_run_side_by_side_and_divide_the_threads():
    meeting, seen = threading.Barrier(2, timeout=60), {}

    def task(lane):
        meeting.wait()
        seen[lane] = torch.get_num_threads()

    with threads.torch_threads(4):
        run_jobs([iter([[task, task]])], 2)
        assert torch.get_num_threads() == 4
    assert seen == {0: 2, 1: 2}


@pytest.mark.parametrize(("failing", "error"), [(0, KeyboardInterrupt), (1, ValueError)])
def test_a_failure_in_one_lane_stops_them_all(failing, error):
    meeting, stages, finished = threading.Barrier(2, timeout=60), [], []

    def task(lane):
        meeting.wait()
        if lane == failing:
            raise error
        time.sleep(0.05)
        finished.append(lane)

    def job():
        for stage in range(3):
            stages.append(stage)
            yield [task, task]

    with pytest.raises(error):
        run_jobs([job()], 2)
    assert stages == [0]
    assert finished == [1 - failing]  # it was waited for
