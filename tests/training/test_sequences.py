"""Chunks, time limits and memory, through the whole trainer."""

import pytest
import torch
from torch import nn

from tests.support.small_tasks import Clock, Constant, Secret, Stamped
from tests.support.trainers import FROZEN, RAW, small_trainer
from tests.support.updates import Passes, StandIn, collect, final, run

SIZES = {
    "rollout.length": 13,
    "model.chunk": 5,
    "rollout.envs": 3,
    "env.kwargs.agents": 2,
    "env.kwargs.width": 7,
}


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("ones", [[], *([key] for key in SIZES), list(SIZES)], ids=str)
def test_every_sample_is_used_once_per_epoch(memory, ones):
    sizes, passes = SIZES | dict.fromkeys(ones, 1), Passes()
    keys = {"model.memory": memory, "ppo.epochs": 2, "ppo.minibatches": 4}
    run(small_trainer(Stamped, sizes, keys, callbacks=[passes]), 1)
    length, _, envs, agents, _ = sizes.values()
    stamps = [
        1000 * b + 10 * t + a for b in range(envs) for t in range(length) for a in range(agents)
    ]
    seen = {
        "actor": [x.inputs.observation[..., 0][x.mask] for x in passes.actor["agent"]],
        "critic": [
            x.inputs.groups["agent"].observation[..., 0][x.mask] for x in passes.critic["agent"]
        ],
    }
    for parts in seen.values():
        for epoch in torch.cat(parts).chunk(2):
            assert sorted(epoch.tolist()) == stamps


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_observation_state_and_reward_stay_on_one_row(memory):
    keys = {"model.memory": memory, "critic.input": "state", "ppo.gamma": 0, "ppo.minibatches": 2}
    passes = Passes()
    rollout = collect(small_trainer(Stamped, SIZES, RAW, keys, callbacks=[passes]))
    assert rollout.done.sum(0).tolist() == [6, 4, 3]  # episodes of 2, 3 and 4 steps
    for batch in passes.critic["agent"]:
        stamp = batch.inputs.groups["agent"].observation[..., 0]
        assert torch.equal((batch.inputs.state + torch.arange(2))[batch.mask], stamp[batch.mask])
        torch.testing.assert_close(batch.target[batch.mask], stamp[batch.mask])  # the reward
        assert (stamp.diff(dim=0)[batch.mask[1:]] == 10).all(), "a chunk stays in its own column"


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ({"env.kwargs.terminates": False}, 10),
        # The mean of 1, 1.9, 2.71, 3.439 and 4.0951, since the steps look alike.
        ({"env.kwargs.terminates": True}, 2.629),
        ({"env.kwargs.terminates": False, "env.time_limit": "terminal"}, 2.629),
    ],
)
def test_a_time_limit_is_not_an_ending(keys, value):
    trainer = small_trainer(
        Constant, keys, {"rollout.length": 10, "ppo.gae_lambda": 1, "ppo.epochs": 4}
    )
    run(trainer, 50)
    assert collect(trainer).values["agent"].mean() == pytest.approx(value, rel=0.03)


class FromState(StandIn):
    def forward(self, inputs, memory):
        return inputs.state.expand(-1, -1, 2) + 0 * self.unused


class FromMemory(nn.Module):
    """Counts the steps by itself, so it is right only if it is handed the right memory."""

    def __init__(self, spec):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def initial_memory(self, batch):
        return torch.zeros(batch, 1)

    def forward(self, inputs, memory):
        counts = []
        for first in inputs.first:
            counts.append(memory * ~first[:, None])
            memory = counts[-1] + 1
        return torch.stack(counts).expand(-1, -1, 2) + 0 * self.unused, memory


@pytest.mark.parametrize("critic", [StandIn, FromState, FromMemory])
@pytest.mark.parametrize("later", [1.0, -500.0])
@pytest.mark.parametrize("length", [5, 8])
def test_the_last_target_bootstraps_from_before_the_reset(critic, later, length):
    keys = {"rollout.envs": 1, "rollout.length": length, "model.chunk": 3, "ppo.gae_lambda": 1}
    keys |= {"env.kwargs.later": later, "critic.input": "state"}
    passes = Passes()
    trainer = small_trainer(Clock, FROZEN, RAW, keys, critic=critic, callbacks=[passes])
    rollout = collect(trainer)
    assert rollout.values["agent"][:, 0, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3][: length + 1]
    (batch,) = passes.critic["agent"]
    in_time = [x.transpose(0, 1).flatten(0, 1)[:5, 0].tolist() for x in (batch.value, batch.target)]
    assert in_time[0] == [0, 1, 2, 3, 4]
    # The last is 1 + 0.9 x 5, and each one before is 1 + 0.9 x the next.
    assert in_time[1] == pytest.approx([7.04755, 6.7195, 6.355, 5.95, 5.5])
    following = collect(trainer).values["agent"][:, 0, 0]
    assert following.tolist() == [(length + t) % 5 for t in range(length + 1)]


@pytest.mark.parametrize("critic", ["state", "observations", "local"])
def test_our_recurrent_critic_values_a_final_view_as_if_the_episode_went_on(critic):
    keys = {"model.memory": "gru", "model.chunk": 3, "critic.input": critic}
    keys |= {"model.normalize_observations": False}  # which a first rollout would move
    cut, whole = (
        collect(small_trainer(Clock, keys, {"env.kwargs.length": length})) for length in (5, 100)
    )
    torch.testing.assert_close(cut.final_values["agent"][4], whole.values["agent"][5])
    torch.testing.assert_close(cut.values["agent"][5:], cut.values["agent"][:4])


@pytest.mark.parametrize(
    ("memory", "low", "high"), [("gru", 0.9, 1), ("lstm", 0.9, 1), ("none", 0.4, 0.6)]
)
def test_only_a_memory_recalls_a_cue(memory, low, high):
    keys = {"model.memory": memory, "model.memory_size": 16, "env.kwargs": {"N": 1, "cues": 2}}
    keys |= {"rollout.envs": 64, "rollout.length": 10, "ppo.epochs": 4}
    assert low <= final(run(small_trainer("mappo/recall", keys), 15), "return/agent") <= high


@pytest.mark.parametrize(
    ("keys", "low", "high"),
    [
        ("critic.input=observations", 0.95, 1),
        ("critic.pool=mean", 0.9, 1),
        ("critic.pool=attention", 0.9, 1),
        ("critic.input=local", -0.1, 0.05),
    ],
)
def test_only_a_centralized_critic_explains_what_a_teammate_sees(keys, low, high):
    history = run(small_trainer(Secret, keys, {"rollout.envs": 64, "ppo.epochs": 4}), 20)
    assert low <= final(history, "explained_variance/agent") <= high
