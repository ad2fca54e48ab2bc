"""Goals and messages, for the particle tasks in which agents talk."""

import torch
from torch import Tensor

from mappo_envs.canvas import BLUE, GREEN, RED, Canvas, colour
from mappo_envs.particles import Body, World

LANDMARKS = [Body(0.05, RED), Body(0.05, GREEN), Body(0.05, BLUE)]


def pick(goal: Tensor, generator: torch.Generator) -> None:
    """Fill `[A, choices, B]` with random one-hot choices."""
    A, choices, B = goal.shape
    chosen = torch.randint(choices, (A, 1, B), generator=generator, device=goal.device)
    goal.zero_().scatter_(1, chosen, 1)


def say(message: Tensor, speech: Tensor) -> None:
    """Fill `[A, words, B]` from one word each, `[B, A]`, or from strengths `[B, A, words]`."""
    if speech.ndim == 2:
        message.zero_().scatter_(1, speech.T.unsqueeze(1).long(), 1)
    else:
        message.copy_(speech.permute(1, 2, 0))


def draw_goal(canvas: Canvas, world: World, agent: int, goal: Tensor) -> None:
    """Tie an agent to the landmark that it must reach. `goal` is `[landmarks, B]`."""
    landmark = int(goal[:, 0].argmax())
    here, there = world.position[agent, :, 0], world.landmark_position[landmark, :, 0]
    canvas.line(here.tolist(), there.tolist(), LANDMARKS[landmark].colour)
    canvas.disc(here.tolist(), 0.03, LANDMARKS[landmark].colour)


def draw_word(canvas: Canvas, world: World, agent: int, message: Tensor) -> None:
    """Ring an agent with one colour for each word. `message` is `[words, B]`."""
    if message[:, 0].any():
        ink = colour(3 + int(message[:, 0].argmax()))
        canvas.ring(world.position[agent, :, 0].tolist(), world.bodies[agent].radius + 0.035, ink)
