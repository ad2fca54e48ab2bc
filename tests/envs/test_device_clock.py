"""With its clock on the device, a task takes the very steps that it takes with a Python clock."""

import numpy as np
import pytest
import torch

from mappo.adapters.batched.tasks import random_actions
from mappo.trees import named_leaves, tree_map
from mappo_envs import TASKS
from tests.support.short_tasks import lasting


@pytest.mark.parametrize(("steps", "start"), [(2, 0), (4, 1), (6, 0), (7, 3), (13, 5)])
@pytest.mark.parametrize("name", TASKS)
def test_rollouts_of_any_length_are_the_same(name, steps, start):
    task, plain = (TASKS[name](3, **lasting(name, 6)) for _ in range(2))
    view, rng = [x.reset(0) for x in (task, plain)][1], np.random.default_rng(0)
    clock, task.clock, plain.clock = task.clock_for_replay(steps), start, start
    for _ in range(4):
        with clock.rollout():
            for _ in range(steps):
                groups = plain.spec.groups.items()
                actions = {k: random_actions(group, view.groups[k], rng) for k, group in groups}
                found, expected = (named_leaves(x.step(actions)) for x in (task, plain))
                found = tree_map(lambda _, x: x, expected, found)  # it may add a final view
                torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=0, atol=0)
