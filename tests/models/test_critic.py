from dataclasses import replace

import numpy as np
import pytest
import torch

from mappo.models.checks.behaviour import example_inputs
from mappo.trees import tree_map
from tests.support.small_tasks import Churn, Match
from tests.support.trainers import small_trainer
from tests.support.updates import weights

POOLS = ["critic.pool=mean", "critic.pool=attention"]


def critic_of(env, *keys):
    """A function from inputs to all slots' values `[T, B, slots]`, and two random inputs."""
    networks, rng = small_trainer(env, *keys).networks, np.random.default_rng(0)

    def values(inputs):
        by_group, _ = networks.values(inputs, networks.critic.initial_memory(3))
        return torch.cat(list(by_group.values()), 2)

    return values, *(example_inputs(networks, (4, 3), rng) for _ in range(2))


def changed(inputs, other, name, slot, field):
    x = getattr(inputs.groups[name], field).clone()
    x[1, :, slot] = getattr(other.groups[name], field)[1, :, slot] + 1
    group = replace(inputs.groups[name], **{field: x})
    return replace(inputs, groups=inputs.groups | {name: group})


@pytest.mark.parametrize("memory", ["model.memory=none", "model.memory=gru"])
@pytest.mark.parametrize(
    "kind", [*POOLS, *(f"critic.input={x}" for x in ("state", "observations", "local"))]
)
def test_a_value_moves_with_the_others_actions_and_never_with_its_own(kind, memory):
    values, inputs, other = critic_of(Churn, kind, memory, "critic.actions=true")
    slots = [("scout", 0), ("scout", 1), ("scout", 2), ("tank", 0), ("tank", 1)]
    for index, (name, slot) in enumerate(slots):
        expected = torch.zeros(4, 3, 5, dtype=torch.bool)
        expected[1] = torch.arange(5) != index  # at that step only, so not through the memory
        moved = values(changed(inputs, other, name, slot, "action")) != values(inputs)
        assert torch.equal(moved, expected)


@pytest.mark.parametrize("kind", [*POOLS, "critic.input=observations", "critic.input=local"])
def test_only_a_local_critic_ignores_the_other_group(kind):
    values, inputs, other = critic_of(Churn, kind)
    moved = values(changed(inputs, other, "tank", 1, "stored_features")) != values(inputs)
    assert moved[1].all(0).tolist() == [kind != "critic.input=local"] * 4 + [True]


@pytest.mark.parametrize("pool", POOLS)
def test_a_pooled_critic_does_not_grow_with_the_agents(pool):
    def size(*keys):
        return len(weights(small_trainer(Match, "critic.actions=true", *keys).networks.critic))

    few, many = "env.kwargs.agents=3", "env.kwargs.agents=40"
    assert size(pool, few) == size(pool, many)
    assert size("critic.pool=none", few) < size("critic.pool=none", many)


@pytest.mark.parametrize("pool", POOLS)
def test_a_pooled_critic_does_not_mind_the_order_of_slots(pool):
    values, inputs, _ = critic_of(Match, pool, "critic.actions=true", "env.kwargs.agents=5")
    rolled = replace(inputs, groups=tree_map(lambda x: x.roll(2, 2), inputs.groups))
    torch.testing.assert_close(values(rolled), values(inputs).roll(2, 2))
