"""`model.action_range=auto`: how large the actions of a `Box` with wide bounds, or none, should be.

`Box(0, inf)` and `Box(-1e12, 1e12)` do not tell whether a good action is 0.5 or 500, and PPO's
small steps would take most of a run to get from one to the other. So the same episodes are played
at random with ever larger actions, and the rewards show at which size the actions matter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, islice, takewhile
from math import inf

import torch
from torch import Tensor

from mappo.inference.match import Match
from mappo.inference.players import Setup
from mappo.inference.scorecard import PlayedStep
from mappo.models.actions import ActionCodec
from mappo.models.bounds import WIDE, Bounds
from mappo.models.networks import Networks
from mappo.training.random_steps import from_random_steps

ENVS, FEWEST_STEPS, MOST_STEPS = 8, 8, 128  # of one trial, which has up to 1% of a run's steps
NO_BOUND = 1e6  # the largest radius that is tried without bounds, or that bounds are trusted with


@dataclass(frozen=True)
class Trial:
    """What random play with one radius paid one group."""

    radius: float
    rewards: Tensor  # [steps, envs] of the mean agent

    @property
    def mean(self) -> float:
        return float(self.rewards.mean())

    @property
    def spread(self) -> float:
        return float(self.rewards.std())

    @property
    def size(self) -> float:
        return float(self.rewards.square().mean().sqrt())

    def beats(self, other: "Trial") -> bool:
        """In every environment, and by enough to matter beside the rewards' own spread."""
        everywhere = bool((self.rewards.mean(0) > other.rewards.mean(0)).all())
        return everywhere and self.mean - other.mean > self.spread / 4

    def is_like(self, other: "Trial") -> bool:
        """Whether each step paid nearly the same."""
        return replace(self, rewards=self.rewards - other.rewards).size <= self.size / 10


Play = Callable[[float], Trial | None]  # from a radius; None if the environment failed


@dataclass(frozen=True)
class Entries:
    """Those of one group's `Box` that share a radius: the widely bounded ones, or the unbounded."""

    bounds: Bounds
    chosen: Tensor  # in the shape of the Box
    declared: tuple[Tensor, Tensor]  # its centre and radius

    def rescale(self, radius: float) -> None:
        """An infinite radius goes back to the declared bounds."""
        if radius < inf:
            self.bounds.rescale(self.chosen, radius)
            return
        live = self.bounds.centre, self.bounds.radius
        for now, before in zip(live, self.declared, strict=True):
            now.copy_(before.where(self.chosen, now))


def measure_action_ranges(networks: Networks, setup: Setup, steps: int) -> None:
    """Set the centres and radii of the trained groups. `steps` are those of the run."""
    codecs = {name: networks.players[name].codec for name in networks.trained}
    if not (kinds := _wide_entries(codecs)):
        return
    for entries in (x for kind in kinds.values() for x in kind.values()):
        entries.rescale(1)
    match = Match(setup, keep_envs=True)
    length = min(steps // (100 * ENVS), MOST_STEPS)

    def play(kind: Mapping[str, Entries], radius: float) -> dict[str, Trial]:
        for entries in kind.values():
            entries.rescale(radius)
        rewards = _random_play(match, setup, codecs, length) if length >= FEWEST_STEPS else {}
        return {k: Trial(radius, x) for k, x in rewards.items() if x.isfinite().all()}

    with closing(match):
        for (_, bounded), kind in kinds.items():
            trials, radii = cache(partial(play, kind)), {}  # all groups share each trial
            repeats = _repeats(trials(1), play(kind, 1))
            for name, entries in kind.items():
                own = partial(_trial_of, name, trials)
                if bounded:
                    widest = float(entries.bounds.widest[entries.chosen].max())
                    radii[name] = _radius_within(own, widest, repeats)
                else:
                    radii[name] = _radius_without_bounds(own, repeats)
            for name, entries in kind.items():
                entries.rescale(radii[name])


def _radius_without_bounds(play: Play, repeats: bool) -> float:
    first = play(1)
    if first is None or first.spread == 0:  # nothing would warn of actions that are too large
        return 1
    return _climb(play, first, NO_BOUND, repeats).radius


def _radius_within(play: Play, widest: float, repeats: bool) -> float:
    """Infinity keeps the bounds. Small actions pay more on many tasks, so that is not enough."""
    if (first := play(1)) is None:
        return 1 if widest > NO_BOUND else inf
    found = _climb(play, first, widest, repeats)
    if widest <= 10 * found.radius:
        return inf
    if (whole := play(inf)) is None:
        return found.radius
    if widest > NO_BOUND:
        return inf if whole.beats(found) else found.radius
    ruinous = found.mean - whole.mean > 3 * found.size
    blind = whole.spread < found.spread / 4  # it hardly ever comes near what pays
    return found.radius if found.beats(whole) and (ruinous or blind) else inf


def _climb(play: Play, first: Trial, widest: float, repeats: bool) -> Trial:
    """Try the radii 3, 10, 30 and so on. The radius 1 stays unless they show it to be too small."""
    trials, too_large = [first], None
    radii = (digit * 10.0**power for power in count() for digit in (3, 10))
    for radius in takewhile(lambda x: x <= widest, radii):
        if (trial := play(radius)) is None:
            break
        if _best(trials).beats(trial):
            too_large = trial
            break
        trials.append(trial)
        if repeats and not trials[1].is_like(first) and trial.mean <= trials[-2].mean:
            break  # small actions have an effect, and larger ones gain nothing

    if (best := _best(trials)).beats(first):
        return next(trial for trial in trials if not best.beats(trial))
    # Where good actions lie on both sides of 0, random ones never gain, but start to lose.
    if too_large and len(trials) > 2 and trials[1].is_like(first):
        return too_large
    return first


def _best(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.mean)


def _trial_of(group: str, play: Callable[[float], dict[str, Trial]], radius: float) -> Trial | None:
    return play(radius).get(group)


def _repeats(one: dict[str, Trial], other: dict[str, Trial]) -> bool:
    """Whether the environment plays the same episodes from the same seed."""
    return all(name in other and trial.is_like(other[name]) for name, trial in one.items())


def _wide_entries(codecs: Mapping[str, ActionCodec]) -> dict[tuple[int, bool], dict[str, Entries]]:
    """By the place of their Box in the action and whether they are bounded, and then by group."""
    found: dict[tuple[int, bool], dict[str, Entries]] = defaultdict(dict)
    for name, codec in codecs.items():
        for place, bounds in enumerate(x for _, x in codec.boxes if x.measured):
            declared = bounds.centre.clone(), bounds.radius.clone()
            wide = bounds.bounded & (bounds.widest > WIDE / 2)
            for bounded, chosen in ((True, wide), (False, ~bounds.bounded)):
                if chosen.any():
                    found[place, bounded][name] = Entries(bounds, chosen, declared)
    return found


def _random_play(
    match: Match, setup: Setup, codecs: Mapping[str, ActionCodec], length: int
) -> dict[str, Tensor]:
    """Each group's rewards, from the same seed each time. Nothing if the environment fails."""

    def rewards(played: Iterator[PlayedStep]) -> dict[str, Tensor]:
        steps = [
            {name: x.double().mean(1) for name, x in step.reward.items()}
            for step in islice(played, length)
        ]
        return {name: torch.stack([step[name] for step in steps]).cpu() for name in codecs}

    return from_random_steps(rewards, match, setup, codecs, match.width(ENVS)) or {}
