"""`ppo.magnet`: a KL towards a copy of the actor, which keeps self-play from going in circles."""

import torch
from torch import Tensor

from mappo.models.changes import built_alike
from mappo.models.copies import copied
from mappo.models.distribution import Action, Distribution
from mappo.models.inputs import Inputs
from mappo.models.parts import PartByPart
from mappo.models.players import GroupPolicy
from mappo.models.replayable import replayable
from mappo.trees import Tree


@replayable
class Magnet:
    def __init__(self, policy: GroupPolicy, every: int) -> None:
        self.copy, self.every = copied(policy).requires_grad_(False), every
        self.age = torch.zeros((), dtype=torch.long, device=policy.codec.starts.device)  # updates

    def follow(self, policy: GroupPolicy) -> None:
        """An actor whose layers were changed is copied anew."""
        if not built_alike(policy, self.copy):
            self.copy = copied(policy).requires_grad_(False)

    @torch.no_grad()
    def refresh(self, policy: GroupPolicy) -> None:
        """Before an update. The device decides, so that a CUDA graph can hold this."""
        due, now = self.age == 0, policy.state_dict()
        for name, kept in self.copy.state_dict().items():
            kept.copy_(torch.where(due, now[name], kept))
        self.age.add_(1).remainder_(self.every)

    def kl(
        self, policy: Distribution | PartByPart, inputs: Inputs, memory: Tree, action: Action
    ) -> Tensor:
        """KL(policy || copy) for each row. Both start a chunk from the actor's memory."""
        with torch.no_grad():
            copy, _ = self.copy(inputs, memory, own_inputs=True)
        if isinstance(policy, Distribution):
            return policy.kl(copy)
        # Parts that depend on each other have no closed form. This has the same mean gradient.
        with torch.no_grad():
            log_prob = copy.log_prob(action)
        return (policy.log_prob(action) - log_prob).square() / 2

    def state(self) -> dict[str, Tree]:
        return {"age": self.age, "weights": dict(self.copy.state_dict())}
