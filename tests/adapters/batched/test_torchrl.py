"""TorchRL's environments, against its own rollouts and a game worked out by hand."""

from functools import partial

import pytest
import torch
from gymnasium import spaces

from mappo.adapters.batched.torchrl.entries import Entries
from mappo.errors import UsageError
from mappo.system.imports import load_object
from mappo.trees import tree_map
from tests.support.playing import opened, play, same, source_of
from tests.support.trainers import default_trainer

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")

ESCORT = "tests.adapters.batched.torchrl_envs:Escort"


def tic_tac_toe():
    from pettingzoo import make
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(make("aec", "classic/tictactoe-v3"), use_mask=True)


@pytest.mark.parametrize(
    ("name", "kwargs", "nodes"),
    [
        (
            "torchrl.envs:VmasEnv",
            {"scenario": "simple_speaker_listener", "max_steps": 5},
            {"speaker_0": ["speaker"], "listener_0": ["listener"]},
        ),
        (
            "torchrl.envs:GymEnv",
            {"env_name": "CartPole-v1", "max_episode_steps": 20},
            {"agent_0": []},
        ),
        (tic_tac_toe, {}, {"player_1": ["player_1"], "player_2": ["player_2"]}),
    ],
    ids=["batched", "one agent", "turns"],
)
@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
def test_logged_returns_are_those_of_a_plain_loop(name, kwargs, nodes, monkeypatch):
    from torchrl import envs

    from mappo.adapters.batched.torchrl.batch import TorchRLEnv

    seeds, reset = [], TorchRLEnv.reset
    monkeypatch.setattr(TorchRLEnv, "reset", lambda x, seed: seeds.append(seed) or reset(x, seed))
    keys = "rollout.envs=2", "rollout.length=32", "ppo.epochs=1", "replay=off", "groups=separate"
    trainer = default_trainer(name, *keys, {"env.kwargs": kwargs})
    env, taken = trainer.loop.env._env, []
    step = env.step

    def noting(data):
        taken.append(data.select(*env.action_keys).clone())
        return step(data)

    monkeypatch.setattr(env, "step", noting)
    metrics = trainer.loop.step()

    make = partial(name if callable(name) else load_object(name), **kwargs)
    plain = make(num_envs=2) if "scenario" in kwargs else envs.SerialEnv(2, make)
    plain.set_seed(seeds[-1])
    data, steps = plain.reset(), []
    for actions in taken:
        stepped, data = plain.step_and_maybe_reset(data.update(actions))
        steps.append(stepped.clone())
    played = torch.stack(steps, 1)
    done = played["next", "done"][..., 0]
    # An episode counts if it began before all those that are still open.
    next_start = (done * torch.arange(1, 33)).cummax(1).values
    start = torch.nn.functional.pad(next_start[:, :-1], (1, 0))
    counts = start < next_start[:, -1].min()
    episodes = done[counts].sum()
    assert metrics["episodes"] == episodes > 1
    for agent, node in nodes.items():
        total = played["next", *node, "reward"][counts].sum()
        assert metrics[f"return/{agent}"] == pytest.approx(float(total / episodes), abs=1e-4)
    assert trainer.parts.source.turn_based == (name is tic_tac_toe)


def test_a_game_worked_out_by_hand():
    source = source_of(ESCORT, metrics=["cost"], signals=["cost"])
    guard, chief = source.spec.groups.values()
    assert (source.api, guard.agents, chief.agents) == (
        "TorchRL",
        ("guard_0", "guard_1"),
        ("chief",),
    )
    assert (guard.action_space, guard.masked) == (spaces.Discrete(3), True)
    assert chief.action_space["aim"] == spaces.Box(0, 2, (1,))
    assert chief.observation_space["age"] == spaces.Discrete(9)
    assert "No agent sees ('weather',)" in source.readings[0]
    batch = source.open(2, 0, state=True)
    start = batch.reset(0)

    def step(*ends):
        orders = {"end": torch.tensor(ends)[:, None], "aim": torch.ones(2, 1, 1)}
        result = batch.step({"guard": torch.tensor([[2, 1]] * 2), "chief": orders})
        return tree_map(torch.clone, result)

    first, _, third = step(0, 1), step(0, 0), step(0, 0)
    guards = first.view.groups["guard"]
    assert first.outcomes["guard"].terminated.tolist() == [[False] * 2, [True] * 2]
    assert first.final is None and first.view.first.tolist() == [False, True]
    assert guards.live.all() and guards.acting.tolist() == [[True, False], [True, True]]
    assert guards.action_mask[0, 0].tolist() == [False, True, True]
    lucks = [view.groups["chief"].observation["luck"] for view in (start, first.view)]
    assert (lucks[0] == lucks[1]).all(-1).flatten().tolist() == [True, False]

    assert third.outcomes["guard"].reward.tolist() == [[2, 1]] * 2
    assert third.outcomes["chief"].reward.tolist() == [[3], [2]]
    assert third.outcomes["guard"].truncated.tolist() == [[True] * 2, [False] * 2]
    assert not third.outcomes["guard"].waits.any()
    assert (third.final.state.tolist(), third.view.state.tolist()) == ([[3], [2]], [[0], [2]])
    assert third.final.groups["guard"].observed[0].tolist() == [True, False]
    assert third.metrics["cost"].tolist() == [2, 2]
    assert third.signals["guard"]["cost"].tolist() == [[1, 3]] * 2


def escort_with_mask_at(*key):
    from torchrl.envs import RenameTransform

    def make(num_envs, device):
        rename = RenameTransform([("guard", "action_mask")], [key])
        return load_object(ESCORT)(num_envs, device).append_transform(rename)

    return make


def test_a_mask_in_another_place_is_warned_of():
    assert not source_of(ESCORT).doubts
    for key in [("guard", "avail_actions"), ("guard", "info", "action_mask"), ("action_mask",)]:
        (doubt,) = source_of(escort_with_mask_at(*key)).doubts
        assert f"{key} looks like" in doubt and "move it to ('guard', 'action_mask')" in doubt
    with pytest.raises(UsageError, match="whose turn it is"):
        source_of(escort_with_mask_at("guard", "mask"))


@pytest.mark.parametrize("transformed", [False, True])
def test_the_time_limit_of_vmas_is_bootstrapped_and_its_own_ending_is_not(transformed):
    from torchrl import envs
    from vmas.scenarios.mpe.simple import Scenario

    class FirstOneWins(Scenario):
        def done(self):
            return torch.arange(self.world.batch_dim) == 0

    def make(num_envs, device):
        env = envs.VmasEnv(FirstOneWins(), num_envs=num_envs, device=device, max_steps=2)
        return (
            envs.TransformedEnv(env, envs.RewardScaling(0, 2, env.reward_keys))
            if transformed
            else env
        )

    with opened(make, envs=2) as batch:
        (outcome,) = play(batch, 2)[1][-1].outcomes.values()
    assert outcome.terminated[:, 0].tolist() == [True, False]
    assert outcome.truncated[:, 0].tolist() == [False, True]


def test_a_dot_reaches_into_nested_entries():
    with opened(ESCORT, metrics=["info.cost"], signals=["info.cost"]) as batch:
        (step,) = play(batch, 1)[1]
    assert step.metrics["info.cost"].tolist() == [2]
    assert step.signals["guard"]["info.cost"].tolist() == [[1, 3]]


def test_the_seed_decides_and_the_callers_stream_is_left_alone():
    before, runs = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        with opened(ESCORT, envs=3, max_steps=1) as batch:
            runs.append(play(batch, 3, seed)[1])
    assert same(runs[0], runs[1]) and not same(runs[0], runs[2])
    assert torch.equal(before, torch.get_rng_state())
    assert all(step.outcomes["chief"].truncated.all() for step in runs[0])


def test_each_kind_of_action_arrives_inside_its_spec():
    from torchrl import data

    kinds = [
        (data.MultiCategorical([2, 4], (3, 2)), spaces.MultiDiscrete([2, 4]), [1, 3], [1, 3]),
        (data.MultiOneHot([2, 3], (3, 5)), spaces.MultiDiscrete([2, 3]), [1, 0], [0, 1, 1, 0, 0]),
        (data.Categorical(4, (3, 1)), spaces.Discrete(4), 3, [3]),
        (data.Binary(2, (3, 2)), spaces.MultiBinary([2]), [1, 0], [1, 0]),
    ]
    for spec, space, ours, theirs in kinds:
        entries, written = Entries.of({("action",): spec}, 0, axes=1, action=True), {}
        entries.write(written, torch.tensor([[ours]] * 3))
        assert entries.space == space and spec.is_in(written["action",])
        assert written["action",][0].tolist() == theirs


def test_a_mistake_gets_its_cure():
    from tests.adapters.batched.torchrl_envs import Escort

    unequal = {
        "scenario": "simple_speaker_listener",
        "group_map": {"all": ["speaker_0", "listener_0"]},
    }
    for env, keys, words in [
        (lambda: Escort(4, "cpu"), {}, "no num_envs parameter"),
        (lambda num_envs, device: Escort(4, device), {}, "Keep the number"),
        (ESCORT, {"kwargs": {"reward_width": 2}}, "one reward each"),
        (ESCORT, {"metrics": ["costs"]}, "no entry 'costs'.*'cost'"),
        (ESCORT, {"signals": ["luck"]}, "one number for each agent"),
        ("torchrl.envs:VmasEnv", {"kwargs": unequal}, "group_map"),
    ]:
        with pytest.raises(UsageError, match=words):
            source_of(env, **keys)
