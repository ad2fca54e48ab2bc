"""mpe2's simple_speaker_listener."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mappo.models.replayable import replayable
from mappo_envs.canvas import GREY
from mappo_envs.lockstep import team
from mappo_envs.particles import Body, ParticleTask, World, action_space, vector
from mappo_envs.speech import LANDMARKS, draw_goal, draw_word, pick, say

WORDS = 3


@replayable
class SpeakerListener(ParticleTask):
    """A speaker that cannot move tells a listener which landmark to go to.

    The speaker sees the goal as a colour. The listener sees its velocity, where the landmarks are,
    and the message. Both are paid minus the listener's squared distance from the goal.
    """

    fits_cuda_graph = True
    env_axis = -1

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        *,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        float64: bool = False,
    ) -> None:
        world = World([Body(0.075, GREY)] * 2, LANDMARKS, num_envs, device, float64)
        self.goal = world.zeros(1, len(LANDMARKS))  # one-hot
        self.message = world.zeros(1, WORDS)
        speech = action_space(continuous_actions, moves=0, words=WORDS)
        groups = {
            "speaker": team("speaker", 1, vector(3), speech),
            "listener": team("listener", 1, vector(11), action_space(continuous_actions)),
        }
        super().__init__(world, groups, max_cycles, goal=self.goal, message=self.message)

    def render(self) -> np.ndarray:
        canvas = self.world.draw()
        draw_word(canvas, self.world, 0, self.message[0])
        draw_goal(canvas, self.world, 1, self.goal[0])
        return canvas.pixels()

    def _start(self) -> None:
        pick(self.goal, self.generator)
        self.message.zero_()
        self.world.scatter(self.generator)

    def _advance(self, actions: dict[str, Tensor]) -> None:
        listener = self.world.steer(actions["listener"])
        self.world.step(functional.pad(listener, (0, 0, 0, 0, 1, 0)))  # the speaker stays put
        say(self.message, actions["speaker"])
        distance = (self.world.landmark_distance[1:] * self.goal).sum(1)  # [1, B]
        self.reward["speaker"].copy_(-distance.square().T)
        self.reward["listener"].copy_(self.reward["speaker"])

    def _observe(self) -> None:
        self._rows["speaker"].copy_(0.15 + 0.5 * self.goal)
        landmarks = self.world.landmark_offset[1:].flatten(1, 2)
        parts = [self.world.velocity[1:], landmarks, self.message]
        torch.cat(parts, 1, out=self._rows["listener"])
        self._publish()
