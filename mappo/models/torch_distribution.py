"""One of `torch.distributions` as the distribution of a continuous part of an action."""

from contextlib import suppress
from math import log

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    Normal,
    TransformedDistribution,
    constraints,
)

from mappo.errors import UsageError
from mappo.models.bounds import Shares
from mappo.models.distribution import Action, Gaussian, Noise, Parameters
from mappo.models.graph_sampling import draw
from mappo.models.replayable import replayable
from mappo.system.torch_state import borrowed_torch_stream

EDGE = 1e-6  # values stay this far inside an interval, at whose ends a density may be infinite


@replayable
class TorchDistribution:
    """Over `[T, B, A, numbers]`. One on a fixed interval is stretched to -1 and 1, the bounds."""

    def __init__(self, given: Distribution, shares: bool) -> None:
        while isinstance(given, Independent):  # the numbers' terms are summed here anyway
            given = given.base_dist
        self._given = given
        # A Simplex's shares are the softmax of the action, so a Dirichlet gives their logarithms.
        self._shares = shares and given.support is constraints.simplex
        low, high = (getattr(given.support, end, None) for end in ("lower_bound", "upper_bound"))
        self._interval = None  # its centre and radius
        if isinstance(low, int | float) and isinstance(high, int | float):
            self._interval = (low + high) / 2, (high - low) / 2

    @property
    def outputs(self) -> Tensor:
        return self._units(_greedy(self._given))

    def mode(self) -> Action:
        return Action(None, self.outputs)

    def sample(self, noise: Noise) -> Action:
        """From the run's own random numbers, though torch's `sample` takes no generator."""
        if noise.for_graph is not None:
            return Action(None, self._units(draw(self._given, noise.for_graph)))
        normal = noise.normal
        assert normal is not None
        try:
            value = self._given.icdf(torch.special.ndtr(normal).clamp(EDGE, 1 - EDGE))
        except NotImplementedError:
            seed = hash(tuple(normal.flatten()[:4].tolist()))
            with borrowed_torch_stream(normal.device):
                _global_stream(normal.device).manual_seed(seed)
                value = self._given.sample()
        return Action(None, self._units(value.detach()))

    def parameters(self, action: Action) -> Parameters:
        """The standard deviation is NaN where torch does not know it in these units."""
        mean = self.outputs
        std = torch.full_like(mean, torch.nan)
        if not self._shares:
            with suppress(NotImplementedError):
                std = self._given.stddev / (self._interval[1] if self._interval else 1)
        return Parameters(mean[..., :0], mean, std)

    def value(self, action: Action) -> Tensor:
        """The action as the given distribution has it."""
        assert action.continuous is not None
        if self._shares:
            return Shares()(action.continuous)
        if self._interval is None:
            return action.continuous
        centre, radius = self._interval
        return centre + radius * action.continuous.clamp(EDGE - 1, 1 - EDGE)

    def log_prob(self, action: Action) -> Tensor:
        return _per_row(self._given.log_prob(self.value(action)) + self._log_radius())

    def log_prob_and_entropy(self, action: Action) -> tuple[Tensor, Tensor]:
        log_prob = self.log_prob(action)
        try:
            return log_prob, _per_row(self._given.entropy() - self._log_radius())
        except NotImplementedError:  # so it is estimated from the sample, and so is its gradient
            return log_prob, -log_prob.detach() * (log_prob - log_prob.detach()).exp()

    def gaussians(self, start: int) -> list[Gaussian]:
        given = self._given
        return [Gaussian(start, given.loc, given.scale.log())] if isinstance(given, Normal) else []

    def _units(self, value: Tensor) -> Tensor:
        if self._shares:
            return Shares().to_units(value)
        if self._interval is None:
            return value
        centre, radius = self._interval
        return (value - centre) / radius

    def _log_radius(self) -> float:
        return 0.0 if self._interval is None else log(self._interval[1])


def _greedy(given: Distribution) -> Tensor:
    """The mean, as a mode need not be one point. Failing that, the base's mean, transformed."""
    try:
        return given.mean
    except NotImplementedError:
        if not isinstance(given, TransformedDistribution):
            raise UsageError(
                f"choose_parts gave a {type(given).__name__}, which has no `mean`. Define that "
                "property: it is the greedy action."
            ) from None
    value = _greedy(given.base_dist)
    for transform in given.transforms:
        value = transform(value)
    return value


def _per_row(x: Tensor) -> Tensor:
    return x.sum(3) if x.ndim > 3 else x


def _global_stream(device: torch.device) -> torch.Generator:
    cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if cuda else torch.default_generator
