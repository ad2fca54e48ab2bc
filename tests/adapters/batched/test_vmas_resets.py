"""Resetting many VMAS environments at once."""

import warnings

import pytest
import torch

from mappo.adapters.batched.vmas_state import WorldState
from mappo.errors import MappoWarning
from mappo.trees import tree_map
from tests.support.playing import opened, play, same, source_of
from tests.support.trainers import small_trainer

ENVS = 12
HALF = torch.arange(ENVS) % 2 == 0


def end(batch, ended, actions):
    """A step in which the environments `ended` reach their time limit."""
    batch._env.steps[ended] = batch._env.max_steps
    return tree_map(torch.clone, batch.step(actions))


def simple_with(extra_reset, reward=lambda self: 0):
    """A factory of VMAS's smallest scenario, whose reset and reward do something more."""
    import vmas
    from vmas.scenarios.mpe.simple import Scenario

    class Changed(Scenario):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            extra_reset(self, env_index)

        def reward(self, agent):
            return super().reward(agent) + reward(self)

    return lambda num_envs, device: vmas.make_env(Changed(), num_envs, device)


@pytest.mark.parametrize(
    ("name", "kwargs"), [("navigation", {"n_agents": 2}), ("give_way", {}), ("drone", {})]
)
def test_a_merged_reset_restarts_what_ended_and_touches_nothing_else(name, kwargs):
    source = source_of(f"vmas/{name}", kwargs=kwargs)
    merged, untouched = (source.open(ENVS, 0, state=False) for _ in range(2))
    merged._env.reset_at = None
    actions = play(merged, 2)[2][0]
    play(untouched, 2)
    assert torch.equal(end(merged, HALF, actions).view.first, HALF)
    untouched.step(actions)

    ours, theirs = (WorldState(batch._env).values.values() for batch in (merged, untouched))
    for a, b in zip(ours, theirs, strict=True):
        rows = ~HALF if a.shape[:1] == HALF.shape else ...
        assert torch.equal(a[rows], b[rows])
    assert merged._env.steps.tolist() == [0, 3] * (ENVS // 2)
    speed = merged._env.agents[0].state.vel.norm(dim=1)
    assert not speed[HALF].any() and speed[~HALF].all()

    later = ([batch.step(actions)] for batch in (merged, untouched))
    assert same(*(tree_map(lambda x: x[~HALF], tuple(steps)) for steps in later))


def test_torch_operations_do_not_grow_with_the_environments_that_end():
    def operations(ending):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            end(batch, slice(ending), actions)
        return len(profile.profiler.kineto_results.events())

    with opened("vmas/simple", envs=64) as batch:
        actions = play(batch, 1)[2][0]
        none, one, some, most = map(operations, (0, 1, 8, 63))
    assert some == most < none + 8 * (one - none)


def python_number(self, index):
    if index is None:
        self.world.agents[0].mass = 1 + torch.rand(()).item()


def shared_tensor(self, index):
    if index is None:
        self.wind = torch.rand(ENVS)  # as long as the batch only by chance


def another_start(self, index):
    if index is None:
        self.world.agents[0].state.vel += 1


def hidden_prize(self, index):
    if index is None:
        type(self).prize = torch.rand(())


def rebuilt_view(self, index):
    if index is None:
        self.counts = torch.zeros(self.world.batch_dim, 2)
        self.first_count = self.counts[:, 0]
    else:
        self.counts[index] = 0


def count(self):
    self.counts += 1
    return self.first_count


def needs_a_batch(self, index):
    assert self.world.batch_dim > 1


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ((python_number,), "_mass, which all environments share"),
        ((shared_tensor,), "scenario.wind"),
        ((another_start,), "a full reset and reset_at disagree"),
        ((hidden_prize, lambda self: self.prize), "lasting effect"),
        ((rebuilt_view, count), "lasting effect"),
        ((needs_a_batch,), "AssertionError"),
    ],
)
@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_a_scenario_that_cannot_be_merged_is_reset_one_by_one(parts, words):
    source, outside = source_of(simple_with(*parts)), torch.get_rng_state()
    batch = source.open(ENVS, 0, state=False)
    assert words in source._merging.problem
    assert torch.equal(torch.get_rng_state(), outside)
    actions = play(batch, 1)[2][0]
    batch._env.reset = None
    end(batch, HALF, actions)
    assert batch._env.steps.tolist() == [0, 2] * (ENVS // 2)


def test_a_merge_that_fails_after_the_trial_is_undone():
    def later_on(self, index):
        if index is None and hasattr(self, "harder"):
            self.world.agents[0].mass = 5
            self.world.landmarks[0].state.pos.add_(1)

    source = source_of(simple_with(later_on))
    changed, untouched = (source.open(ENVS, 0, state=False) for _ in range(2))
    actions = play(changed, 1)[2][0]
    play(untouched, 1)
    assert source._merging.problem is None
    changed._env.scenario.harder = True
    end(changed, HALF, actions)
    untouched.step(actions)
    assert "_mass" in source._merging.problem
    assert changed._env.steps.tolist() == [0, 2] * (ENVS // 2)
    later = ([batch.step(actions)] for batch in (changed, untouched))
    assert same(*(tree_map(lambda x: x[~HALF], tuple(steps)) for steps in later))


def test_a_full_reset_that_costs_more_than_single_ones_is_not_used():
    def slow(self, index):
        for _ in range(2000 if index is None else 0):
            torch.zeros(1)

    with opened(simple_with(slow), envs=ENVS) as batch:
        actions = play(batch, 1)[2][0]
        batch._env.reset = None
        assert torch.equal(end(batch, HALF, actions).view.first, HALF)


def staggered(name):
    """Half of the environments end on every third step."""
    import vmas

    def make(num_envs, device):
        env = vmas.make_env(name, num_envs, device)
        even = torch.arange(num_envs, device=device) % 2 == 0
        env.scenario.done = lambda: even & (env.steps == 3)
        return env

    return make


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("name", "merges"), [("simple", True), ("het_mass", False)])
def test_training_on_vmas_warns_once_of_slow_resets_on_a_gpu(name, merges, device):
    keys = {"device": device, "rollout.envs": 16, "rollout.length": 6, "steps": 96}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MappoWarning)
        policy = small_trainer(staggered(name), keys).train(progress=False)
    assert policy.device.type == device
    slow = [warning for warning in caught if "one by one" in str(warning.message)]
    assert len(slow) == (device == "cuda" and not merges)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:This VMAS scenario")
def test_vmas_navigation_is_learnt_on_cuda():
    import mappo

    config = mappo.Config.load("vmas-navigation", "device=cuda", "seed=0", "steps=128000")
    trainer = mappo.Trainer(config)
    returns = [trainer.step().get("return/agent") for _ in range(20)]
    assert [x for x in returns if x is not None][-1] > 1
