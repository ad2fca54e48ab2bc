"""A recurrent actor of your own. It gets [T, B, A, ...] when acting and when training alike.

python examples/recurrent_actor.py [STEPS]
"""

import sys

from torch import Tensor, nn

import mappo


class Rememberer(nn.Module):
    def __init__(self, spec: mappo.ActorSpec) -> None:
        super().__init__()
        self.slots = len(spec.agents)
        self.core = mappo.Memory(spec.features, 32, "lstm")
        self.head = nn.Linear(32, spec.outputs)

    def initial_memory(self, batch: int) -> Tensor:
        return self.core.initial(batch, self.slots)  # [B, A, 64]

    def forward(self, inputs: mappo.Inputs, memory: Tensor) -> tuple[Tensor, Tensor]:
        # An episode may start anywhere in the T steps: `first` says where to forget.
        x, memory = self.core(inputs.features, memory, inputs.first, inputs.acting)
        return self.head(x), memory  # [T, B, A, outputs], and the memory after the last step


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 200_000
    config = mappo.Config(steps=steps, env={"id": "mappo/recall"}, ppo={"lr": 3e-3})
    *_, metrics = mappo.Trainer(config, actor=Rememberer)
    print(f"It recalls {metrics['return/agent']:.0%} of the cues. With no memory it would be 25%.")
