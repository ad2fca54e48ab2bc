"""The four problems that the examples solve, on the examples' own environments."""

from collections import defaultdict

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import mappo
from examples.critic_sees_actions import Formation
from examples.nested_observations import Cards
from examples.recurrent_actor import Rememberer
from examples.shared_actor import Reach, Walker, final_distance
from mappo.spaces import leaves
from mappo.trees import tree_get, tree_items, tree_map
from tests.support.small_tasks import Clock, Match
from tests.support.trainers import FROZEN, small_trainer
from tests.support.updates import StandIn, collect, run


def test_spaces_keyed_by_agent_make_one_group_that_learns_to_reach_its_targets():
    keys = {"rollout.envs": 8, "rollout.length": 25, "ppo.epochs": 8, "ppo.entropy": 0}
    with small_trainer(Reach, keys, actor=Walker) as trainer:
        assert trainer.policy.groups["agent"].agents == ("0", "65537")
        assert final_distance(trainer.policy, 2) > 15
        run(trainer, 25)
        assert final_distance(trainer.policy, 4) < 3


@pytest.mark.parametrize(("envs", "length"), [(1, 120), (3, 61)])
def test_one_key_shows_the_critic_all_observations_and_actions(envs, length):
    keys = {"critic.actions": True, "rollout.envs": envs, "rollout.length": length}
    with small_trainer(Formation, keys, {"ppo.minibatches": 7}) as trainer:
        assert trainer.config.critic.input == "observations"
        rollouts = [collect(trainer), collect(trainer)]
    done = torch.cat([rollout.done for rollout in rollouts])
    assert done[:120, 0].nonzero().flatten().tolist() == [84, 84 + 34]
    for name, shape in {"leader": (1, 120), "wing": (2, 150)}.items():
        group, taken = rollouts[0].inputs.groups[name], rollouts[0].decisions[name].action.discrete
        assert group.observation.shape == (length, envs, *shape)
        assert torch.equal(group.action, torch.eye(4)[taken[..., 0]])


def test_bootstraps_use_actions_drawn_from_the_policy():
    class Leaning(nn.Module):
        """Takes action 1 with the probability (step count + 1) / 8."""

        def __init__(self, spec):
            super().__init__()

        def forward(self, inputs, memory):
            return torch.cat([7 - inputs.observation, 1 + inputs.observation], -1).log()

    class OthersAction(StandIn):
        def forward(self, inputs, memory):
            return inputs.groups["agent"].action[..., 1].flip(2) + 0 * self.unused

    keys = {"critic.actions": True, "rollout.envs": 1000, "rollout.length": 7}
    rollout = collect(small_trainer(Clock, FROZEN, keys, actor=Leaning, critic=OthersAction))
    taken = rollout.decisions["agent"].action.discrete[..., 0]
    assert torch.equal(rollout.values["agent"][:-1], taken.flip(2).float())
    assert rollout.final_values["agent"][4].mean() == pytest.approx(6 / 8, abs=0.04)
    assert rollout.values["agent"][-1].mean() == pytest.approx(3 / 8, abs=0.04)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_a_model_always_gets_time_batch_and_agents_apart(memory):
    shapes = defaultdict(set)

    class Watching(nn.Linear):
        def __init__(self, space):
            super().__init__(1, 5)

        def forward(self, obs):
            shapes[torch.is_grad_enabled()].add(tuple(obs.shape))
            return super().forward(obs)

    keys = {"model.memory": memory, "model.chunk": 4, "rollout.envs": 3, "critic.input": "local"}
    trainer = small_trainer(Clock, keys, encoder=Watching)
    shapes.clear()
    run(trainer, 1)
    assert shapes[True] == {(4, 6, 2, 1) if memory == "gru" else (1, 24, 2, 1)}  # training
    assert (1, 3, 2, 1) in shapes[False]  # acting and bootstrapping
    assert {shape[1:] for shape in shapes[False]} == {(3, 2, 1)}


def test_an_own_memory_is_trained_in_chunks_and_carried_by_the_policy():
    keys = {"env.kwargs": {"N": 1, "cues": 2}, "rollout.envs": 64, "rollout.length": 10}
    trainer = small_trainer("mappo/recall", keys, {"ppo.epochs": 4}, actor=Rememberer)
    run(trainer, 15)
    for cue in (0, 1):
        policy = trainer.policy
        for observation in [np.eye(3)[cue], *np.zeros((3, 3)), np.eye(3)[2]]:
            action = policy.act({"agent_0": observation}, deterministic=True)
        assert action == {"agent_0": cue}


@pytest.mark.parametrize(
    "keys", [{}, {"model.normalize_observations": False, "model.memory": "gru"}]
)
def test_an_encoder_gets_the_declared_nesting(keys):
    space, seen = Cards().observation_space, []

    class Watching(nn.Linear):
        def __init__(self, given):
            super().__init__(420, 5)
            assert given == space

        def forward(self, obs):
            seen.append(obs)
            return super().forward(mappo.flatten(space, obs))

    with small_trainer(Cards, keys, {"rollout.length": 2}, encoder=Watching) as trainer:
        run(trainer, 1)
    for obs in seen:
        assert isinstance(obs, tuple) and isinstance(obs[9]["b"], tuple)
        assert [path for path, _ in tree_items(obs)] == [leaf.path for leaf in leaves(space)]
        assert (obs[9]["a"].dtype, obs[9]["b"][1]["b2"].dtype) == (torch.int64, torch.float64)
    value = tree_map(lambda x: x[0, 0, 0].numpy(), seen[-1])
    assert space.contains(value) and abs(tree_get(value, (0, "b", 0, "b2"))) > 0
    expected = gymnasium.spaces.flatten(space, value).astype(np.float32)
    np.testing.assert_array_equal(mappo.flatten(space, seen[-1])[0, 0, 0], expected)
    assert expected.shape == (420,)


def test_a_model_can_be_named_by_an_import_string():
    trainer = small_trainer(Match, "model.actor=examples.recurrent_actor:Rememberer")
    assert isinstance(trainer.networks.players["agent"].actor, Rememberer)
