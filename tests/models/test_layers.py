import numpy as np
import pytest
import torch

from mappo.models.checks.behaviour import example_inputs
from mappo.models.players import initial_memory
from mappo.trees import tree_map
from tests.support.small_tasks import Churn, Constant
from tests.support.trainers import small_trainer


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.parametrize("keys", ["model.activation=relu", "model.layer_norm=true"])
def test_the_networks_gradients_match_finite_differences(memory, keys):
    more = {"model.memory": memory, "model.hidden": [9, 7], "model.head_gain": 1}
    networks = small_trainer(Churn, keys, more).networks
    inputs = example_inputs(networks, (4, 3), np.random.default_rng(0))
    inputs = tree_map(lambda x: x.double() if x.is_floating_point() else x, inputs)
    networks, cpu = networks.double(), torch.device("cpu")
    policy = networks.players["scout"]

    def loss():
        values, _ = networks.values(inputs, initial_memory(networks.critic, 3, cpu))
        distribution, _ = policy(inputs.groups["scout"], initial_memory(policy.actor, 3, cpu))
        return distribution.entropy().sum() + values["scout"].sin().sum() + values["tank"].sum()

    torch.manual_seed(0)
    parameters = [*policy.parameters(), *networks.critic.parameters()]
    with torch.no_grad():  # away from the kinks that zero biases put a ReLU on
        for parameter in parameters:
            parameter += 0.05 * torch.randn_like(parameter)
    for parameter, gradient in zip(
        parameters, torch.autograd.grad(loss(), parameters), strict=True
    ):
        step = 1e-7 * torch.randn_like(parameter)
        with torch.no_grad():
            before = loss()
            parameter += step
            torch.testing.assert_close(
                loss() - before, (gradient * step).sum(), rtol=1e-3, atol=1e-11
            )


def test_an_input_norm_leaves_a_single_number_alone():
    keys = {"model.input_norm": True, "model.agent_id": False}
    networks = small_trainer(Constant, keys).networks
    inputs = example_inputs(networks, (4, 3), np.random.default_rng(0)).groups["agent"]
    outputs = networks.players["agent"](inputs, None)[0].outputs
    assert len(outputs[..., 0].unique()) == 4 * 3 * 2
