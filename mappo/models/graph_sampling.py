"""Samples of torch's distributions by plain arithmetic on normal noise, which ONNX can express."""

from math import sqrt

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from mappo.errors import UsageError

TRIES = 4  # at a gamma variate, each of which succeeds in over 95% of cases
NORMALS = 2 * (2 * TRIES + 1)  # for each number that is drawn, as a Beta takes two such variates
EDGE = 1e-7


def uniform(normal: Tensor) -> Tensor:
    """Standard normal noise as uniform noise, which is never 0 or 1."""
    return (0.5 + 0.5 * torch.erf(normal / sqrt(2))).clamp(EDGE, 1 - EDGE)


def draw(given: Distribution, noise: Tensor) -> Tensor:
    """A sample `[..., numbers]` from standard normal `noise [..., numbers, NORMALS]`."""
    first = noise[..., 0]
    match given:
        case distributions.Independent():
            return draw(given.base_dist, noise)
        case distributions.TransformedDistribution():
            value = draw(given.base_dist, noise)
            for transform in given.transforms:
                value = transform(value)
            return value
        case distributions.Normal():
            return given.loc + given.scale * first
        case distributions.MultivariateNormal():
            return given.loc + (given.scale_tril * first[..., None, :]).sum(-1)
        case distributions.Gamma():
            return _log_gamma(given.concentration, noise).exp() / given.rate
        case distributions.Dirichlet():
            return _log_gamma(given.concentration, noise).softmax(-1)
        case distributions.Beta():
            ones = _log_gamma(given.concentration1, noise)
            return (ones - _log_gamma(given.concentration0, noise[..., NORMALS // 2 :])).sigmoid()
    try:
        return given.icdf(uniform(first))
    except NotImplementedError:
        raise UsageError(
            f"ONNX cannot sample a {type(given).__name__}, which has no icdf. Define that method, "
            "or export with --greedy (in Python, sample=False)."
        ) from None


def _log_gamma(shape: Tensor, noise: Tensor) -> Tensor:
    """The logarithm of a gamma variate: one of `shape + 1` by Marsaglia and Tsang, scaled down."""
    d = (shape + 2 / 3)[..., None]
    x, log_u = noise[..., :TRIES], uniform(noise[..., TRIES : 2 * TRIES + 1]).log()
    v = (1 + x / (9 * d).sqrt()).clamp(min=EDGE) ** 3
    accepted = log_u[..., :TRIES] < 0.5 * x * x + d * (1 - v + v.log())
    value = torch.ones_like(shape)
    for attempt in range(TRIES):
        value = torch.where(accepted[..., attempt], v[..., attempt], value)
    return (d[..., 0] * value).log() + log_u[..., TRIES] / shape
