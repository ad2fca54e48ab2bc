import numpy as np
import pytest

from mappo.studies.curves import resampled
from mappo.studies.statistics import band, estimate, final_and_best, interquartile_mean


def test_final_and_best_are_means_of_a_twentieth_of_the_run():
    values = np.zeros(40)  # so windows of 2
    values[[0, 10, 11, 38, 39]] = 9, 4, 6, 1, 3
    assert final_and_best(values) == (2, 5)  # the lone 9 counts only as half of a window


def test_the_window_of_a_short_run_is_one_update():
    assert final_and_best(np.array([1.0, 7.0, 3.0])) == (3, 7)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, 2, 9], 4), ([100, 1, 2, 4], 3), ([-50, 1, 2, 6, 100], 3), ([9, 9, 0, 0, 1, 2, 3, 6], 3)],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(values, expected):
    assert interquartile_mean(np.array(values)) == expected


def test_the_interval_is_that_of_the_exact_bootstrap_distribution():
    # The ones among four draws are Binomial(4, 1/4): P(0) = 32%, P(>=3) = 5.1% and P(4) = 0.4%.
    found = estimate([0, 0, 0, 1])
    assert (found.mean, found.mean_interval) == (0.25, (0, 0.75))
    assert (found.iqm, found.iqm_interval) == (0, (0, 1))  # three ones fill the middle half


def test_the_interval_of_many_seeds_is_the_normal_one():
    low, high = estimate(list(range(100))).mean_interval
    margin = 1.96 * np.sqrt((100**2 - 1) / 12 / 100)
    assert (low, high) == pytest.approx((49.5 - margin, 49.5 + margin), abs=0.25)


def test_an_estimate_repeats_whatever_the_order_of_the_seeds():
    values = [0.3, 1.7, -2.2, 5.1, 0.9, 3.3, 4.25]
    assert estimate(values) == estimate(values[::-1])


def test_one_seed_has_no_interval():
    found = estimate([3.0])
    assert (found.mean, found.iqm, found.mean_interval, found.iqm_interval) == (3, 3, None, None)


def test_a_band_is_the_interval_at_each_point():
    curves = np.array([[0, 5], [0, 5], [0, 5], [1, 5]])
    assert band(curves).tolist() == [[0, 5], [0.75, 5]]


def test_seeds_are_averaged_only_where_all_of_them_have_values():
    early = np.array([0.0, 10.0]), np.array([0.0, 10.0])
    late = np.array([4.0, 20.0]), np.array([0.0, 32.0])
    x, seeds = resampled([early, late])
    assert (x[0], x[-1]) == (4, 10)
    assert seeds[:, [0, -1]].tolist() == [[4, 10], [0, 12]]
