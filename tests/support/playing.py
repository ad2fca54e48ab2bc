"""Opening environments and playing them at random, for the adapters' tests."""

from contextlib import contextmanager

import numpy as np
import torch

from mappo.adapters.batched.tasks import random_actions
from mappo.adapters.source import open_source
from mappo.config.keys import EnvConfig
from mappo.trees import tree_items, tree_map


def source_of(env, workers_allowed=False, **keys):
    by_id = isinstance(env, str)
    keys = EnvConfig(id=env if by_id else None, **keys)
    return open_source(
        keys, None if by_id else env, torch.device("cpu"), workers_allowed=workers_allowed
    )


@contextmanager
def opened(env, envs=1, workers=0, state=True, **keys):
    batch = source_of(env, workers != 0, **keys).open(envs, workers, state=state)
    try:
        yield batch
    finally:
        batch.close()


def play(batch, steps, seed=0):
    """Copies of the first view, of each step and of each step's actions."""
    rng = np.random.default_rng(0)
    view = first = tree_map(torch.clone, batch.reset(seed))
    results, actions = [], []
    for _ in range(steps):
        groups = batch.spec.groups.items()
        actions.append({key: random_actions(g, view.groups[key], rng) for key, g in groups})
        results.append(tree_map(torch.clone, batch.step(actions[-1])))
        view = results[-1].view
    return first, results, actions


def run(env, steps, **options):
    """The steps of one random run."""
    with opened(env, **options) as batch:
        return play(batch, steps)[1]


def row(records, field):
    """A field of environment 0 across all groups, as a list."""
    return [x for record in records.values() for x in getattr(record, field)[0].flatten().tolist()]


def same(one, other):
    a, b = (dict(tree_items(tuple(steps))) for steps in (one, other))
    return a.keys() == b.keys() and all(torch.equal(a[path], b[path]) for path in a)


def check_masks(before, step):
    """What the protocol promises of any step."""
    ended = step.view.first[:, None]
    for key, outcome in step.outcomes.items():
        was, now = before.groups[key], step.view.groups[key]
        finished = outcome.terminated | outcome.truncated
        assert not (outcome.terminated & outcome.truncated).any()
        assert not (finished & ~was.live).any()
        assert not (was.live & ended & ~finished).any()
        assert torch.equal(now.live & ~now.first, was.live & ~finished)
        assert not (now.acting & ~(now.live & now.observed)).any()
        going_on = was.live & ~finished
        assert torch.equal(outcome.waits & going_on, going_on & ~now.acting)
        if outcome.truncated.any():
            final = step.final.groups[key]
            assert final.live[outcome.truncated].all()
            assert not final.live[outcome.terminated].any()
    assert torch.cat([slots.acting for slots in step.view.groups.values()], 1).any(1).all()
    assert (step.final is not None) == any(o.truncated.any() for o in step.outcomes.values())
