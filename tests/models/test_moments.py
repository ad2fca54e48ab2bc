from math import nan

import numpy as np
import pytest
import torch

from mappo.models.value_normalizer import ValueNormalizer


@pytest.mark.parametrize(("size", "offset"), [(1e-3, 0), (1, -5), (10, 1e6)])
def test_any_batches_give_numpys_moments_of_the_kept_rows(size, offset):
    torch.manual_seed(0)
    moments, kept = ValueNormalizer(), []
    for index, rows in enumerate([1, 50, 4, 700, 9]):
        x = (torch.randn(rows, 2, 1) + index) * size + offset
        mask = torch.rand(rows, 2) < (0.7 if index != 2 else 0)
        kept.append(x[mask].double().numpy())
        moments.update(x.masked_fill(~mask[..., None], nan), mask)
    rows = np.concatenate(kept)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-3)
    np.testing.assert_allclose(moments(x), (x.numpy() - rows.mean(0)) / rows.std(0), atol=0.01)
    torch.testing.assert_close(moments.restore(moments(x)), x)


@pytest.mark.parametrize("value", [0, 1e-9, 0.1, 1234.567, 1e6 + 0.3])
@pytest.mark.parametrize("rows", [3, 100_000])
def test_the_rounding_of_a_constant_is_not_taken_for_spread(value, rows):
    moments, x = ValueNormalizer(), torch.full((rows, 1), float(value))
    for _ in range(3):
        moments.update(x, torch.ones(rows, dtype=torch.bool))
        assert moments.scale.tolist() == [1]
        assert moments(x).abs().max() <= 1e-6 * value


@pytest.mark.parametrize("size", [1e-12, 1e-9, 1e12, 1e20, 1e38])
def test_any_order_of_magnitude_is_standardised_alike(size):
    torch.manual_seed(0)
    moments, x = ValueNormalizer(), -3 * torch.rand(3, 500, 1)
    for batch in x:
        moments.update(batch * size, torch.ones(500, dtype=torch.bool))
    variance, mean = torch.var_mean(x, (0, 1), correction=0)
    torch.testing.assert_close(moments(x * size), (x - mean) / variance.sqrt(), atol=1e-4, rtol=0)


def test_no_rows_change_nothing():
    moments, x = ValueNormalizer(), torch.tensor([[4.0]])
    moments.update(x, torch.tensor([False]))
    assert moments(x) == 4
