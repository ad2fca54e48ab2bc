"""Many agents with a Dict observation and a continuous action."""

from math import nan, tau

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from mappo.models.replayable import replayable
from mappo.spec import EnvSpec
from mappo_envs.arguments import count, environments
from mappo_envs.canvas import Canvas, colour
from mappo_envs.lockstep import Lockstep, team

ARENA = 100.0
SPAWN = 30.0
TRIP = 30.0
STRIDE = 2.0
MOST_AGENTS = 10_000


@replayable
class Navigation(Lockstep):
    """N agents each walk to a target of their own, 30 away; the cost grows linearly with N.

    An agent sees `Dict(current_pos, target)` and moves by its action, up to 2 along each axis. Each
    step pays minus its distance from the target, over 30. An episode's last step reports the
    agents' mean `distance`, and `success`, the share of them within 2 of their targets.
    """

    fits_cuda_graph = True
    env_axis = 0

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        *,
        N: int = 2,
        max_cycles: int = 25,
    ) -> None:
        N = count("N", N, most=MOST_AGENTS)
        num_envs = environments(num_envs, 6 * N, device, "N")
        self.position = torch.zeros(num_envs, N, 2, dtype=torch.float32, device=device)
        self.target = torch.zeros_like(self.position)
        self._distance = self.position.new_zeros(num_envs)
        self._success = torch.zeros_like(self._distance)
        point = Box(-ARENA, ARENA, (2,), np.float32)
        sees, moves = Dict(current_pos=point, target=point), Box(-STRIDE, STRIDE, (2,), np.float32)
        super().__init__(
            EnvSpec({"agent": team("agent", N, sees, moves)}),
            num_envs,
            device,
            length=count("max_cycles", max_cycles),
            observation={"agent": {"current_pos": self.position, "target": self.target}},
            variables={"position": self.position, "target": self.target},
            metrics={"distance": self._distance, "success": self._success},
        )

    def render(self) -> np.ndarray:
        positions, targets = self.position[0].tolist(), self.target[0].tolist()
        canvas = Canvas(5 + max(SPAWN + TRIP, float(np.abs(positions).max())))
        for agent, (position, target) in enumerate(zip(positions, targets, strict=True)):
            canvas.line(position, target, colour(agent))
            canvas.ring(target, 3.2, colour(agent))
            canvas.disc(position, 2.0, colour(agent))
        return canvas.pixels()

    def _start(self) -> None:
        self.position.uniform_(-SPAWN, SPAWN, generator=self.generator)
        angle = torch.empty_like(self.reward["agent"]).uniform_(0, tau, generator=self.generator)
        heading = torch.stack([angle.cos(), angle.sin()], -1)
        torch.add(self.position, heading, alpha=TRIP, out=self.target)

    def _advance(self, actions: dict[str, Tensor]) -> None:
        self.position.add_(actions["agent"].clamp(-STRIDE, STRIDE)).clamp_(-ARENA, ARENA)
        distance = torch.hypot(*(self.target - self.position).unbind(-1))  # [B, A]
        torch.div(distance, -TRIP, out=self.reward["agent"])
        last, arrived = self._at(self.length), (distance <= STRIDE).float()
        self._distance.copy_(distance.mean(1).where(last, nan))
        self._success.copy_(arrived.mean(1).where(last, nan))

    def _observe(self) -> None:
        """The observation is `position` and `target` themselves."""
