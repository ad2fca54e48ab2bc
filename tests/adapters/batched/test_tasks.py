"""Tensor tasks, starting from the one in the documentation, and VMAS."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from mappo.errors import RunError, UsageError
from mappo.spec import EnvSpec, GroupSpec
from tests.support.playing import check_masks, opened, play, row, run, same, source_of


@pytest.fixture(scope="module")
def meet():
    page = (Path(__file__).parents[3] / "docs" / "environments.md").read_text()
    names = {"__name__": "meet"}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names["Meet"]


def test_the_documented_task_runs_unwrapped(meet):
    with opened(meet, envs=3, kwargs={"length": 4}) as batch:
        view, steps, _ = play(batch, 8)
    assert type(batch) is meet
    assert [step.view.first[0].item() for step in steps] == [False, False, False, True] * 2
    check_masks(steps[2].view, steps[3])
    assert view.first.all()


def with_slots(step, **changes):
    slots = replace(step.view.groups["walker"], **changes)
    return replace(step, view=replace(step.view, groups={"walker": slots}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: with_slots(x, observation=torch.zeros(2, 7, 1)), r"\[B, A, 1\].*\(2, 7, 1\)"),
        (lambda x: with_slots(x, live=torch.ones(7, 2)), "live must be torch.bool"),
        (lambda x: with_slots(x, action_mask=torch.ones(7, 2, 3)), "masked=True"),
        (lambda x: replace(x, outcomes={}), r"outcomes must be a dict with the keys \['walker'\]"),
        (lambda x: replace(x, final=None), "final must be"),
        (lambda x: (x.view, x.outcomes), "mappo.TimeStep"),
    ],
)
def test_a_task_that_breaks_its_spec_is_told_where(meet, spoil, words):
    class Spoilt(meet):
        def step(self, actions):
            return spoil(super().step(actions))

    with pytest.raises(UsageError, match=words):
        source_of(Spoilt, kwargs={"length": 1})


def test_what_a_task_cannot_do_is_refused(meet):
    with pytest.raises(UsageError, match=r"env\.max_steps"):
        source_of(meet, max_steps=5)
    with pytest.raises(UsageError, match="no num_envs parameter"):
        source_of(lambda: meet(4, "cpu"))
    with pytest.raises(UsageError, match="draws no frames"):
        source_of(meet).open(1, 0, state=False, render=True)


@pytest.mark.parametrize(
    ("actions", "given", "flat"),
    [(Discrete(3), [0, 1, 1], [0, 1, 1]), (MultiBinary(3), [0, 1, 2], [1, 0, 0, 1, 1, 1])],
)
def test_a_mask_in_the_observation_becomes_the_action_mask(meet, actions, given, flat):
    class Masked(meet):
        seen = Dict(action_mask=Box(0, 2, (3,)))
        spec = EnvSpec({"walker": GroupSpec(("a", "b"), seen, actions)})

        def step(self, actions):
            return super().step({"walker": torch.ones(self.num_envs, 2)})

        def view(self):
            view = super().view()
            observation = {"action_mask": torch.tensor(given).float().expand(self.num_envs, 2, 3)}
            slots = replace(view.groups["walker"], observation=observation)
            return replace(view, groups={"walker": slots})

    with opened(Masked) as batch:
        step = play(batch, 1)[1][0]
    assert batch.spec.groups["walker"].masked and batch.length == 20
    assert row(step.view.groups, "action_mask") == row(step.final.groups, "action_mask") == flat * 2


def test_vmas_pays_what_a_plain_loop_is_paid():
    import random

    import vmas

    with opened("vmas/balance", envs=2) as batch:
        _, steps, actions = play(batch, 10, seed=3)
    plain = vmas.make_env("balance", 2)
    plain.reset(seed=random.Random(3).getrandbits(32))
    rewards = [torch.stack(plain.step(list(x["agent"].unbind(1)))[1], 1) for x in actions]
    assert torch.equal(sum(rewards), sum(step.outcomes["agent"].reward for step in steps))


def test_vmas_tells_termination_from_truncation_and_resets_only_what_ended():
    import vmas

    def make(num_envs, device):
        env = vmas.make_env("navigation", num_envs, device, continuous_actions=False)
        env.scenario.done = lambda: (env.steps == 2) & (torch.arange(num_envs) == 0)
        return env

    steps = run(make, 3, envs=2, max_steps=3, metrics=["pos_rew"])
    outcomes = [step.outcomes["agent"] for step in steps]
    assert [x.terminated[:, 0].tolist() for x in outcomes] == [[0, 0], [1, 0], [0, 0]]
    assert [x.truncated[:, 0].tolist() for x in outcomes] == [[0, 0], [0, 0], [0, 1]]
    before, after = (x.groups["agent"].observation for x in (steps[2].final, steps[2].view))
    assert torch.equal(before[0], after[0]) and not torch.equal(before[1], after[1])
    assert steps[0].metrics["pos_rew"].isfinite().all()


def test_a_nan_from_vmas_is_named():
    import vmas

    def make(num_envs, device):
        env = vmas.make_env("navigation", num_envs, device)
        env.scenario.reward = lambda agent: 0 / (env.steps - 3 + torch.arange(num_envs).eq(0) * 9)
        return env

    with pytest.raises(RunError, match=r"'agent_0', reward: .*step 3 of environment 1 .*NaN"):
        run(make, 3, envs=2)


def test_a_second_vmas_instance_disturbs_no_random_stream():
    source = source_of("vmas/balance", max_steps=2)
    training, evaluation = (source.open(2, 0, state=False) for _ in range(2))
    alone = play(training, 5)[1]
    step, untouched = training.step, torch.get_rng_state()
    training.step = lambda actions: (evaluation.reset(9), step(actions))[1]
    assert same(alone, play(training, 5)[1])
    assert torch.equal(torch.get_rng_state(), untouched)
