"""Agents are told apart in a group of any size, and by any actor."""

import pytest
import torch
from torch import nn

from mappo.inference.onnx_model import ExportedActor
from tests.support.small_tasks import Match
from tests.support.trainers import default_trainer
from tests.support.updates import run

SMALL = {"threads": 1, "cpu_tapes": False, "rollout.envs": 4, "rollout.length": 4}


class Roles(Match):
    """Every third agent is paid for action 0, and the others for action 1."""

    def pay(self, actions):
        return {"agent": actions["agent"] == (torch.arange(self.agents) % 3).clamp(max=1)}


class ById(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(len(spec.agents), spec.outputs)

    def forward(self, inputs, memory):
        return self.head(inputs.agent_id)


class Talks(ById):
    communicates = True


class Ignores(ById):
    def forward(self, inputs, memory):
        return self.head(inputs.features[..., :2])


@pytest.mark.parametrize(
    ("agents", "width", "code"), [(10, 10, {}), (300, 34, {}), (40, 40, {"actor": ById})]
)
def test_every_agent_has_an_id_of_its_own_and_a_large_teams_are_narrow(agents, width, code):
    trainer = default_trainer(Match, SMALL, {"env.kwargs.agents": agents}, **code)
    assert trainer.networks.players["agent"].ids.unique(dim=0).shape == (agents, width)


def test_twelve_agents_that_see_the_same_take_different_roles():
    trainer = default_trainer(Roles, SMALL, "env.kwargs.agents=12", "rollout.envs=16")
    assert run(trainer, 12)[-1]["step_reward/agent"] > 0.85  # with no ids, at most 2 / 3


def test_a_larger_team_that_exchanges_messages_takes_the_ids_in_turn():
    policy = default_trainer(Match, SMALL, actor=Talks).policy
    found = policy.distribution({f"agent_{i}": 0 for i in range(5)})
    chances = [x.probs.tolist() for x in found.values()]
    assert chances[0] == chances[2] == chances[4] != chances[1] == chances[3]


@pytest.mark.parametrize(("actor", "reads"), [(ById, True), (Ignores, False)])
def test_an_exported_actor_asks_for_its_agent_only_if_it_reads_ids(actor, reads):
    module = default_trainer(Match, SMALL, actor=actor).networks.players["agent"]
    assert ("agent" in [port.name for port in ExportedActor(module, False).inputs]) == reads
