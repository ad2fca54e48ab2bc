from math import log

import pytest
import torch

from mappo.algorithm import losses


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.0, 2, -2, -2),
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.4, 0),
        (0.5, 2, -1, -1),
        (1.5, -2, 3, 3),
        (0.5, -2, 1.6, 0),
        (1.5, 0, 0, 0),
    ],
)
def test_the_surrogate_is_clipped_only_where_it_would_gain(ratio, advantage, loss, slope):
    log_ratio = torch.tensor(log(ratio), requires_grad=True)
    got = losses.policy_loss(log_ratio, torch.tensor(float(advantage)), clip=0.2)
    got.backward()
    assert (got.item(), log_ratio.grad.item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize(
    ("value", "target", "clip", "delta", "loss", "slope"),
    [
        (1, 4, None, None, 4.5, -3),
        (1, 4, None, 10, 4.5, -3),
        (1, 4, None, 2, 4, -2),
        (1, 4, 0.5, None, 6.125, 0),  # it went far enough towards the target, and is held at 0.5
        (-1, 4, 0.5, None, 12.5, -5),  # it went the wrong way, and is pulled back
        (0.25, 4, 0.5, 1, 3.25, -1),
    ],
)
def test_the_value_loss(value, target, clip, delta, loss, slope):
    value = torch.tensor(float(value), requires_grad=True)
    got = losses.value_loss(value, torch.tensor(0.0), torch.tensor(float(target)), clip, delta)
    got.backward()
    assert (got.item(), value.grad.item()) == pytest.approx((loss, slope))


def test_the_kl_estimate_averages_to_the_kl_and_is_never_negative():
    old, new = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.1, 0.3, 0.6])
    estimates = losses.approximate_kl((new / old).log())
    assert old @ estimates == pytest.approx(0.5 * log(5) + 0.2 * log(1 / 3))
    assert estimates.min() >= 0


def test_the_kl_penalty_adapts_outside_a_band_around_its_target():
    kls = torch.tensor([0.004, 0.006, 0.019, 0.021])
    assert losses.adapt_kl_penalty(torch.tensor(2.0), kls, 0.01).tolist() == [1, 2, 2, 3]
