from math import nan

import pytest
import torch

from mappo import Outcome
from mappo.algorithm.advantages import gae, standardize


def column(*values):
    return torch.tensor(values)[:, None, None]


def flags(text):
    return column(*(letter == "x" for letter in text))


def test_termination_truncation_and_the_rollouts_end_by_hand():
    outcome = Outcome(column(1.0, 2, 3, 4, 5), flags(".x..."), flags(".x.x."), flags("....."))
    values, finals = column(10.0, 20, 30, 40, 50, 60), column(nan, nan, nan, 100, nan)
    advantages = gae(outcome, flags("xxxxx"), values, finals, gamma=0.5, gae_lambda=0.5)
    # The errors are 1 + 10 - 10, 2 - 20, 3 + 20 - 30, 4 + 50 - 40 and 5 + 30 - 50.
    assert advantages.flatten().tolist() == [1 - 18 / 4, -18, -7 + 14 / 4, 14, -15]


def test_an_empty_slot_may_hold_anything():
    outcome = Outcome(column(1.0, nan, 3), flags("x.."), flags("..."), flags("..."))
    advantages = gae(outcome, flags("x.x"), column(4.0, nan, 2, 8), column(nan, nan, nan), 0.5, 1)
    assert advantages.flatten().tolist() == [-3, 0, 5]


def per_decision(t, reward, terminated, truncated, waits, values, finals, gamma, gae_lambda):
    """GAE as on paper: over one slot's own decisions, from the one at tick `t`."""
    paid = 0
    for u in range(t, len(reward)):
        paid += reward[u]
        discount = 1 if waits[u] else gamma
        if terminated[u]:
            return paid - values[t]
        if truncated[u]:
            return paid + discount * finals[u] - values[t]
        if u == len(reward) - 1:
            return paid + discount * values[u + 1] - values[t]
        if not waits[u]:
            rest = (reward, terminated, truncated, waits, values, finals, gamma, gae_lambda)
            error = paid + gamma * values[u + 1] - values[t]
            return error + gamma * gae_lambda * per_decision(u + 1, *rest)


@pytest.mark.parametrize("waiting", [0, 0.6])
@pytest.mark.parametrize(("gamma", "gae_lambda"), [(0.9, 0.8), (1, 1), (0.7, 0), (0, 0.5)])
def test_against_a_plain_sum_over_each_slots_decisions(waiting, gamma, gae_lambda):
    torch.manual_seed(0)
    shape = (17, 3, 2)
    outcome = Outcome(torch.randn(shape), *(torch.rand(shape) < p for p in (0.1, 0.1, waiting)))
    values, finals = torch.randn(18, 3, 2), torch.randn(shape)
    got = gae(outcome, torch.ones(shape, dtype=torch.bool), values, finals, gamma, gae_lambda)
    for b in range(3):
        for a in range(2):
            slot = [x[:, b, a].tolist() for x in (*vars(outcome).values(), values, finals)]
            expected = [per_decision(t, *slot, gamma, gae_lambda) for t in range(17)]
            assert got[:, b, a].tolist() == pytest.approx(expected, abs=1e-5)


def test_only_acting_rows_set_the_scale():
    standard = standardize(column(1.0, 1e6, 5), flags("x.x"))
    assert standard.flatten()[::2].tolist() == pytest.approx([-1, 1])
    assert standardize(column(3.0, 3), flags("..")).isfinite().all()


@pytest.mark.parametrize("size", [1e-9, 1, 1e20])
def test_advantages_of_any_size_are_standardised_but_rounding_is_not(size):
    acting, signs = torch.ones(1000, dtype=torch.bool), torch.tensor([-1.0, 1.0]).repeat(500)
    torch.testing.assert_close(standardize(size * (signs + 3), acting), signs)
    assert not standardize(size * (1 + 1.2e-7 * signs), acting).any()
