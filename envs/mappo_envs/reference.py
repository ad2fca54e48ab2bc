"""mpe2's simple_reference."""

import numpy as np
import torch
from torch import Tensor

from mappo.models.replayable import replayable
from mappo_envs.arguments import fraction
from mappo_envs.canvas import GREY
from mappo_envs.lockstep import team
from mappo_envs.particles import MOVES, Body, ParticleTask, World, action_space, vector
from mappo_envs.speech import LANDMARKS, draw_goal, draw_word, pick, say

WORDS = 10


@replayable
class Reference(ParticleTask):
    """Two agents each know the landmark that the other must reach, and have ten words to say it.

    An agent sees its velocity, where the landmarks are, the other's goal as a colour, and the
    other's message. A discrete action is `move + 5 * word`.
    """

    fits_cuda_graph = True
    env_axis = -1

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        *,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        float64: bool = False,
    ) -> None:
        self._local_ratio = fraction("local_ratio", local_ratio)
        world = World([Body(0.06, GREY)] * 2, LANDMARKS, num_envs, device, float64)
        self.goal = world.zeros(2, len(LANDMARKS))  # one-hot: where each wants the other to go
        self.message = world.zeros(2, WORDS)
        agents = team("agent", 2, vector(21), action_space(continuous_actions, words=WORDS))
        super().__init__(world, {"agent": agents}, max_cycles, goal=self.goal, message=self.message)

    def render(self) -> np.ndarray:
        canvas = self.world.draw()
        for agent in range(2):
            draw_goal(canvas, self.world, agent, self.goal[1 - agent])
            draw_word(canvas, self.world, agent, self.message[agent])
        return canvas.pixels()

    def _start(self) -> None:
        pick(self.goal, self.generator)
        self.message.zero_()
        self.world.scatter(self.generator)

    def _advance(self, actions: dict[str, Tensor]) -> None:
        action = actions["agent"]
        discrete = action.ndim == 2
        self.world.step(self.world.steer(action % MOVES if discrete else action))
        say(self.message, action // MOVES if discrete else action[..., MOVES:])
        local = -(self.world.landmark_distance.flip(0) * self.goal).sum(1)  # [A, B]
        self.reward["agent"].copy_(local.mean(0).lerp(local, self._local_ratio).T)

    def _observe(self) -> None:
        landmarks, colour = self.world.landmark_offset.flatten(1, 2), 0.25 + 0.5 * self.goal
        parts = [self.world.velocity, landmarks, colour, self.message.flip(0)]
        torch.cat(parts, 1, out=self._rows["agent"])
        self._publish()
