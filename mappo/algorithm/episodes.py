"""Episode returns and lengths, in the environment's own rewards, for a whole rollout at once."""

from dataclasses import dataclass
from math import nan

import torch
from torch import Tensor

from mappo.models.replayable import replayable

ENDS = "(ends)"  # among the metrics of episodes: the steps of this rollout after which they ended


@replayable
@dataclass(frozen=True)
class Episodes:
    """Entry `[k, b]` is the k-th episode of environment b that this rollout touched."""

    ended: Tensor  # [T + 1, B]
    returns: Tensor  # [T + 1, B, A] undiscounted
    lengths: Tensor  # [T + 1, B, A] steps for which the slot was live
    lives: Tensor | None = None  # [T + 1, B, A] agents that held the slot, if it changes hands

    def per_agent(self, values: Tensor) -> Tensor:
        """`[T + 1, B]`: the mean over the agents that took part in each episode."""
        return values.sum(-1) / self._agents().clamp(min=1)

    def counted(self) -> Tensor:
        """`[T + 1, B]`: the episodes that ended, and that this group took part in."""
        return self.ended & self._took_part().any(-1)

    def means(self) -> list[Tensor]:
        """`[T + 1, B]` each: the return and the length per agent. NaN unless it is `counted`."""
        counted, agents = self.counted(), self._agents()
        return [(x.sum(-1) / agents).where(counted, nan) for x in (self.returns, self.lengths)]

    def holders(self) -> Tensor:
        """`[T + 1, B, A]`: how many agents held each slot in each episode."""
        return self._took_part() if self.lives is None else self.lives

    def _agents(self) -> Tensor:
        return self.holders().sum(-1)

    def _took_part(self) -> Tensor:
        return (self.lengths > 0) | (self.returns != 0)


@replayable
class EpisodeLog:
    """One group's running totals."""

    def __init__(self, envs: int, slots: int, device: torch.device, by_life: bool = False) -> None:
        """With `by_life`, each agent that holds a slot in an episode counts as one of its own."""
        self.open = torch.zeros(2 + by_life, envs, slots, dtype=torch.float64, device=device)

    def add(
        self,
        reward: Tensor,
        live: Tensor,
        done: Tensor,
        abandoned: Tensor | None = None,
        first: Tensor | None = None,
    ) -> Episodes:
        """Take `reward`, `live` and `first` as `[T, B, A]`, and the flags as `[T, B]`.

        An episode that is `abandoned` stops there, but does not count as ended.
        """
        ends = done.cumsum(0)
        rows = (
            [reward, live] if first is None or len(self.open) == 2 else [reward, live, first & live]
        )
        steps = torch.stack([row.double() for row in rows])
        episode = (ends - done.long())[None, ..., None].expand_as(steps)
        totals = torch.cat([self.open[:, None], torch.zeros_like(steps)], 1)
        totals.scatter_add_(1, episode, steps)
        unfinished = ends[-1][None, None, :, None].expand_as(totals[:, :1])
        self.open.copy_(totals.gather(1, unfinished)[:, 0])
        ended = torch.arange(len(done) + 1, device=done.device)[:, None] < ends[-1]
        if abandoned is not None:
            crashes = ends.new_zeros(ended.shape)
            ended &= crashes.scatter_add(0, episode[0, ..., 0], abandoned.long()) == 0
        return Episodes(ended, *totals)

    def drop(self, envs: Tensor) -> None:
        """Forget the open episodes where `envs [B]` is set."""
        self.open.masked_fill_(envs[:, None], 0)


@replayable
def at_last_steps(values: Tensor, done: Tensor) -> Tensor:
    """From `[T, B]` to each episode's value at its last step, `[T + 1, B]`; NaN if it goes on."""
    spare = len(done) + 1  # a row for all other steps
    episode = (done.cumsum(0) - 1).where(done, spare)
    found = values.new_full((spare + 1, done.shape[1]), nan, dtype=torch.float64)
    return found.scatter(0, episode, values.double())[:spare]


@replayable
def by_start(
    metrics: dict[str, Tensor], ended: Tensor, done: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Sort the metrics of the episodes that `ended`, all `[T + 1, B]`, by when those began.

    Each becomes `[B + T, 2]`, a sum and a count: first for each environment's episode that was
    open before the rollout, and then for all episodes that began after each step. Also returns,
    `[B]`, after how many steps each episode began that is open now, or 0 if it was before.
    """
    steps = torch.arange(1, len(done) + 1, device=done.device)[:, None].expand_as(done)
    metrics = metrics | {ENDS: at_last_steps(steps, done)}
    values = torch.stack(list(metrics.values()))  # [M, T + 1, B]
    counts = ended & ~values.isnan()
    pairs = torch.stack([values.where(counts, 0.0), counts.double()], -1)  # [M, T + 1, B, 2]
    following = done.cumsum(0)[None, ..., None].expand_as(pairs[:, 1:])
    later = pairs.gather(1, following).where(done[..., None], 0.0).sum(2)
    sums = torch.cat([pairs[:, 0], later], 1)
    return dict(zip(metrics, sums, strict=True)), (steps * done).amax(0)
