"""mpe2's simple_tag."""

import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo_envs.arguments import count
from mappo_envs.canvas import GREEN, GREY, RED
from mappo_envs.lockstep import team
from mappo_envs.particles import MOST_BODIES, Body, ParticleTask, World, action_space, vector

CHASER = Body(0.075, RED, solid=True, acceleration=3.0, max_speed=1.0)
PREY = Body(0.05, GREEN, solid=True, acceleration=4.0, max_speed=1.3)
OBSTACLE = Body(0.2, GREY, solid=True, spawn=0.9)
CATCH = 10.0


@replayable
class Tag(ParticleTask):
    """Slow chasers (adversary) hunt faster prey (agent) around obstacles.

    Each sees its velocity and position, where the obstacles and the other agents are, and the
    velocities of the prey other than itself.
    """

    fits_cuda_graph = True
    env_axis = -1

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        *,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        float64: bool = False,
    ) -> None:
        prey = count("num_good", num_good, most=MOST_BODIES)
        self._chasers = chasers = count("num_adversaries", num_adversaries, most=MOST_BODIES)
        obstacles = count("num_obstacles", num_obstacles, least=0, most=MOST_BODIES)
        agents = [CHASER] * chasers + [PREY] * prey
        world = World(agents, [OBSTACLE] * obstacles, num_envs, device, float64)
        others = [[j for j in range(prey) if j != i] for i in range(prey)]
        self._other_prey = chasers + torch.tensor(others, dtype=torch.long, device=device)

        width, moves = 2 * (1 + len(agents) + obstacles + prey), action_space(continuous_actions)
        groups = {
            "adversary": team("adversary", chasers, vector(width), moves),
            "agent": team("agent", prey, vector(width - 2), moves),
        }
        super().__init__(world, groups, max_cycles)

    def _advance(self, actions: dict[str, Tensor]) -> None:
        world, chasers = self.world, self._chasers
        world.step(world.steer(torch.cat([actions["adversary"], actions["agent"]], 1)))
        gaps = world.agent_distance[chasers:, :chasers]  # [prey, chasers, B]
        caught = CATCH * (gaps < CHASER.radius + PREY.radius).sum(1)  # [prey, B]
        self.reward["adversary"].copy_(caught.sum(0).unsqueeze(1))
        self.reward["agent"].copy_(-(caught + _straying(world.agent_position[chasers:])).T)

    def _observe(self) -> None:
        world, chasers = self.world, self._chasers
        common = torch.cat([world.velocity, world.agent_position, world.offset.flatten(1, 2)], 1)
        every_prey = world.velocity[chasers:].flatten(0, 1).expand(chasers, -1, -1)
        other_prey = world.velocity[self._other_prey].flatten(1, 2)
        torch.cat([common[:chasers], every_prey], 1, out=self._rows["adversary"])
        torch.cat([common[chasers:], other_prey], 1, out=self._rows["agent"])
        self._publish()


def _straying(position: Tensor) -> Tensor:
    """What prey at `[prey, 2, B]` pay for being near the arena's edge or beyond it."""
    away = position.abs()
    inside, outside = (10 * (away - 0.9)).clamp(min=0), (2 * away - 2).exp().clamp(max=10)
    return torch.where(away < 1, inside, outside).sum(1)
