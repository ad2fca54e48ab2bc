from math import inf, nan

import numpy as np
import pytest
import torch

from mappo.models.moments import RunningMoments


@pytest.mark.parametrize("markers", [False, True])
def test_any_batches_give_numpys_moments_of_the_kept_rows(markers):
    torch.manual_seed(0)
    moments, kept = RunningMoments(3), []
    for index, rows in enumerate([1, 50, 4, 700, 9]):
        x = (torch.randn(rows, 2, 3) + index) * torch.tensor([1e-3, 1, 10])
        x += torch.tensor([0, -5, 1e6])
        mask = torch.rand(rows, 2) < (0.7 if index != 2 else 0)
        kept.append(x[mask].double().numpy())
        moments.update(x.masked_fill(~mask[..., None], nan), mask, markers=markers)
    rows = np.concatenate(kept)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-3)
    np.testing.assert_allclose(moments(x), (x.numpy() - rows.mean(0)) / rows.std(0), atol=0.01)
    torch.testing.assert_close(moments.restore(moments(x)), x)


@pytest.mark.parametrize("value", [0, 1e-9, 0.1, 1234.567, 1e6 + 0.3])
@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("rows", [3, 100_000])
def test_the_rounding_of_a_constant_is_not_taken_for_spread(value, rows, markers):
    moments, x = RunningMoments(2), torch.full((rows, 2), float(value))
    for _ in range(3):
        moments.update(x, torch.ones(rows, dtype=torch.bool), markers=markers)
        assert moments.scale.tolist() == [1, 1]
        assert moments(x).abs().max() <= 1e-6 * value


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("size", [1e-12, 1e-9, 1e12, 1e20, 1e38])
def test_any_order_of_magnitude_is_standardised_alike(size, markers):
    torch.manual_seed(0)
    moments, x = RunningMoments(2), torch.rand(3, 500, 2) * torch.tensor([3, -1])
    for batch in x:
        moments.update(batch * size, torch.ones(500, dtype=torch.bool), markers=markers)
    variance, mean = torch.var_mean(x, (0, 1), correction=0)
    torch.testing.assert_close(moments(x * size), (x - mean) / variance.sqrt(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("marker", [inf, -inf, 1e20, torch.finfo().max])
@pytest.mark.parametrize("share", [0.002, 0.5, 0.97])
def test_a_marker_leaves_the_statistics_to_the_other_readings(marker, share):
    torch.manual_seed(0)
    moments, x, marked = RunningMoments(2), 10 * torch.rand(2000, 2), torch.rand(2000) < share
    x[marked, 0] = marker
    moments.update(x, torch.ones(2000, dtype=torch.bool), markers=True)
    for column, readings in enumerate([x[~marked, 0], x[:, 1]]):
        assert moments.shift[column].item() == pytest.approx(readings.mean().item(), rel=1e-5)
        assert moments.scale[column].item() == pytest.approx(
            readings.std(correction=0).item(), rel=1e-5
        )


def test_a_batch_of_markers_alone_changes_nothing():
    moments, both = RunningMoments(1), torch.tensor([True, True])
    for batch in ([1.0, 5.0], [inf, 1e20]):
        moments.update(torch.tensor(batch), both, markers=True)
    assert (moments.shift.item(), moments.scale.item()) == (3, 2)


def test_no_rows_change_nothing():
    moments, x = RunningMoments(1), torch.tensor([[4.0]])
    moments.update(x, torch.tensor([False]))
    assert moments(x) == 4
