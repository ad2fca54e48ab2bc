"""Encoders for lists and graphs. Neither the order of the items nor the padding changes a result.

Every item goes through the same layers, so no weight depends on the capacity.
"""

from collections.abc import Callable
from math import gcd

import torch
from torch import Tensor, nn

from mappo.models.features import Items
from mappo.models.replayable import replayable
from mappo.trees import Path, Tree, tree_get

ROUNDS = 2  # of messages, so a node learns of others up to this many edges away
HEADS = 4
# Large scores let attention become sharp within a short run. A small total is used only where it is
# needed, which matters because it changes with the size of the set.
SCORE_GAIN, TOTAL_GAIN = 16.0, 0.3

MakeLayer = Callable[[int], nn.Module]  # one hidden layer, from the width of its input


@replayable
class ItemEncoder(nn.Module):
    """Encodes each item of a list, together with a `context [..., width]` that all items share."""

    def __init__(self, items: Items, encoder: nn.Module) -> None:
        super().__init__()
        self._items = [items]  # in a plain list, as its statistics belong to the featurizer
        self.encoder = encoder

    def forward(self, observation: Tree, context: Tensor) -> tuple[Tensor, Tensor]:
        """`[..., capacity, width]`, and which of the items are present."""
        tree, features, present = self._items[0](observation)
        context = context.unsqueeze(-2).expand(*present.shape, -1)
        return self.encoder(tree, features, [context]), present


@replayable
class Pool(nn.Module):
    """Sums up a set: attention picks out single items, and a total and the size serve to count."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = gcd(width, HEADS)  # each weighs the items for its own share of the features
        self.score = nn.Linear(width, self.heads, bias=False)
        nn.init.zeros_(self.score.weight)  # so attention starts as a plain mean
        self.width = 2 * width + 1

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        """From `x [..., capacity, width]` and `present [..., capacity]`. An empty set gives 0."""
        present = present[..., None]
        x, count = torch.where(present, x, 0.0), present.to(x.dtype).sum(-2)
        weights = torch.where(present, SCORE_GAIN * self.score(x), -1e9).softmax(-2)
        picked = (weights[..., None] * x.unflatten(-1, (self.heads, -1))).sum(-3).flatten(-2)
        total = x.sum(-2) * (TOTAL_GAIN * count.clamp(min=1).rsqrt())
        return torch.cat([picked, total, count.log1p()], -1)


@replayable
class SetEncoder(nn.Module):
    def __init__(self, items: ItemEncoder, width: int) -> None:
        super().__init__()
        self.items, self.pool = items, Pool(width)
        self.width = self.pool.width

    def forward(self, observation: Tree, context: Tensor) -> Tensor:
        return self.pool(*self.items(observation, context))


@replayable
class GraphEncoder(nn.Module):
    """Passes messages both ways along the edges, and then pools the nodes as a set."""

    def __init__(
        self,
        nodes: ItemEncoder,
        edges: ItemEncoder | None,
        path: Path,
        width: int,
        make_layer: MakeLayer,
    ) -> None:
        super().__init__()
        self.nodes, self.edges, self.edges_path = nodes, edges, path
        inputs = width * (2 if edges is None else 3)
        self.rounds = nn.ModuleList(Messages(inputs, width, make_layer) for _ in range(ROUNDS))
        self.pool = Pool(width)
        self.width = self.pool.width

    def forward(self, observation: Tree, context: Tensor) -> Tensor:
        x, present = self.nodes(observation, context)
        edges = tree_get(observation, self.edges_path)
        linked = edges["present"][..., None]
        ends = torch.where(linked, edges["items"]["ends"], 0)
        features = [] if self.edges is None else [self.edges(observation, context)[0]]
        for messages in self.rounds:
            x = messages(x, ends, features, linked)
        return self.pool(x, present)


@replayable
class Messages(nn.Module):
    """One round. An edge sends one message to its head and another to its tail."""

    def __init__(self, inputs: int, width: int, make_layer: MakeLayer) -> None:
        super().__init__()
        self.to_tail, self.to_head = make_layer(inputs), make_layer(inputs)
        self.update = make_layer(3 * width)

    def forward(self, x: Tensor, ends: Tensor, features: list[Tensor], linked: Tensor) -> Tensor:
        """`x` is `[..., nodes, width]`, `ends` `[..., edges, 2]` and `linked` `[..., edges, 1]`."""
        places = [end[..., None].expand(*end.shape, x.shape[-1]) for end in ends.unbind(-1)]
        edge = torch.cat([*(x.gather(-2, place) for place in places), *features], -1)
        received = []
        for layer, place in zip((self.to_tail, self.to_head), places, strict=True):
            message = torch.where(linked, layer(edge), 0.0)
            total = message.new_zeros(x.shape).scatter_add(-2, place, message)
            degree = total.new_zeros(*x.shape[:-1], 1)
            degree = degree.scatter_add(-2, place[..., :1], linked.to(total.dtype))
            # A sum would grow fast with the degree, and a mean would hide it.
            received.append(total * degree.clamp(min=1).rsqrt())
        return x + self.update(torch.cat([x, *received], -1))
