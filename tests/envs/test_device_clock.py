"""With its clock on the device, a task takes the very steps that it takes with a Python clock."""

import numpy as np
import pytest
import torch

from mappo.adapters.batched.tasks import random_actions
from mappo.trees import named_leaves, tree_map
from mappo_envs import TASKS
from tests.support.short_tasks import lasting


@pytest.mark.parametrize(
    ("steps", "start", "cuts"),
    [(2, 0, 0), (4, 1, 0), (6, 0, 0), (7, 3, 0), (13, 5, 0), (2, 0, 2), (4, 1, 2), (13, 0, 2)],
)
@pytest.mark.parametrize("name", TASKS)
def test_rollouts_of_any_length_are_the_same(name, steps, start, cuts):
    task, plain = (TASKS[name](3, **lasting(name, 6)) for _ in range(2))
    view, rng = [x.reset(0) for x in (task, plain)][1], np.random.default_rng(0)
    clock, task.clock, plain.clock = task.clock_for_replay(steps), start, start
    for rollout in range(4):
        clock = clock if clock.fits() else task.clock_for_replay(steps)
        with clock.rollout():
            for _ in range(steps):
                groups = plain.spec.groups.items()
                actions = {k: random_actions(group, view.groups[k], rng) for k, group in groups}
                found, expected = (named_leaves(x.step(actions)) for x in (task, plain))
                found = tree_map(lambda _, x: x, expected, found)  # it may add a final view
                torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=0, atol=0)
        if rollout < cuts:
            for x in (task, plain):
                x.cut_episodes(torch.arange(3) == rollout)


@pytest.mark.parametrize("name", TASKS)
def test_a_cut_starts_a_whole_new_episode_and_leaves_the_others_alone(name):
    task, uncut = (TASKS[name](3, **lasting(name, 6)) for _ in range(2))
    view, rng, ends = [x.reset(0) for x in (task, uncut)][1], np.random.default_rng(0), []
    for step in range(1, 15):
        groups = task.spec.groups.items()
        actions = {k: random_actions(group, view.groups[k], rng) for k, group in groups}
        found, expected = (x.step(actions) for x in (task, uncut))
        ends += [(step, env) for env in found.view.first.nonzero().flatten().tolist()]
        if step < 6:  # after which new episodes are drawn
            others = [tree_map(lambda x: x[::2], named_leaves(x)) for x in (found, expected)]
            torch.testing.assert_close(*others, rtol=0, atol=0, equal_nan=True)
        if step == 2:
            assert task.cut_episodes(torch.tensor([False, True, False])).first[1]
    assert ends == [(6, 0), (6, 2), (8, 1), (12, 0), (12, 2), (14, 1)]
