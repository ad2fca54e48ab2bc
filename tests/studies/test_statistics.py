import numpy as np
import pytest

from mappo.studies.curves import resampled
from mappo.studies.statistics import (
    band,
    estimate,
    improvement,
    interquartile_mean,
    optimality_gap,
    over_tasks,
)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, 2, 9], 4), ([100, 1, 2, 4], 3), ([-50, 1, 2, 6, 100], 3), ([9, 9, 0, 0, 1, 2, 3, 6], 3)],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(values, expected):
    assert interquartile_mean(np.array(values)) == expected


def test_the_interval_is_students():
    # The squared distances from 3 add up to 14, and t with 2 degrees of freedom is 4.303.
    found = estimate([1, 2, 6])
    assert found.mean_interval == found.iqm_interval == pytest.approx((-3.573, 9.573), abs=1e-3)


def test_the_interval_of_the_interquartile_mean_is_yuens():
    # Winsorised, these are 1, 1, 2, 6, 6, with a sum of squares of 26.8. Three values are kept.
    margin = 4.303 * np.sqrt(26.8 / (3 * 2))
    assert estimate([-50, 1, 2, 6, 100]).iqm_interval == pytest.approx((3 - margin, 3 + margin))


def test_each_task_counts_the_same_however_many_seeds_it_has():
    found = over_tasks([[0, 2], [3, 5, 7]])
    # The two means have variances of 1 and 4/3. Welch's 2.88 degrees of freedom are rounded down.
    margin = 4.303 * np.sqrt((1 + 4 / 3) / 4)
    assert (found.mean, *found.mean_interval) == pytest.approx((3, 3 - margin, 3 + margin))
    # The seeds weigh 5/4 and 5/6, and a weight of 1 is dropped at each end.
    assert found.iqm == pytest.approx((0 * 1 / 4 + 2 * 5 / 4 + 3 * 5 / 6 + 5 * 4 / 6) / 3)


def test_seeds_are_drawn_within_their_task_and_apart_from_those_of_others():
    assert over_tasks([[0, 0], [9, 9]], "bootstrap").mean_interval == (4.5, 4.5)
    # The ones among six draws are Binomial(6, 1/2): P(0) = 1.6% and P(<=1) = 11%.
    found = over_tasks([[0, 1]] * 3, "bootstrap")
    assert found.mean_interval == pytest.approx((1 / 6, 5 / 6))


def test_the_probability_of_improvement_counts_pairs_of_seeds_in_each_task():
    ours, theirs = [[1, 2, 3], [5, 5]], [[0, 2, 4], [1, 2]]  # 4 wins and a tie of 9, and 4 of 4
    probability, interval = improvement(ours, theirs)
    assert (probability, improvement(theirs, ours)[0]) == (0.75, 0.25)
    assert interval == pytest.approx((0.3006, 0.9544), abs=1e-4)  # Wilson's, for 3 of 4


def test_three_seeds_that_all_win_do_not_prove_an_improvement():
    ours, theirs = [[4, 5, 6]], [[1, 2, 3]]
    assert improvement(ours, theirs)[1] == pytest.approx((3 / (3 + 1.96**2), 1), abs=1e-4)
    assert improvement(ours, theirs, "bootstrap") == (1, (1, 1))


def test_a_probabilitys_bootstrap_draws_the_seeds_of_both_methods():
    # As for the mean of 0, 0, 0, 1, whichever side has the seed that differs.
    assert improvement([[0, 0, 0, 2]], [[1, 1]], "bootstrap") == (0.25, (0, 0.75))
    assert improvement([[1, 1]], [[0, 2, 2, 2]], "bootstrap") == (0.25, (0, 0.75))


@pytest.mark.parametrize("centres", [[0], [-1, 0, 1]])
def test_intervals_of_three_seeds_hold_the_truth_as_often_as_they_say(centres):
    studies = np.random.default_rng(0).normal(np.c_[centres], 1, (400, len(centres), 3))
    found = [(x.mean_interval, x.iqm_interval) for x in map(over_tasks, studies)]
    covered = (np.prod(found, -1) < 0).mean(0)
    assert 0.92 < covered[0] < 0.98 and covered[1] > 0.92


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize(
    ("centres", "spreads"),
    [([0.5, 0.95], [0.15, 0.005]), ([0, 0.2, 1], [0.005] * 3)],
    ids=["solved and noisy", "far apart"],
)
def test_the_iqm_across_unlike_tasks_is_inside_its_interval(centres, spreads, seeds):
    def draw(*shape):
        return np.random.default_rng(1).normal(np.c_[centres], np.c_[spreads], shape)

    truth = interquartile_mean(draw(len(centres), 100_000).ravel())
    low, high = np.array([over_tasks(x).iqm_interval for x in draw(600, len(centres), seeds)]).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92  # 0.93, less the noise of 600 trials


def test_seeds_that_all_pass_the_mark_do_not_prove_that_there_is_no_gap():
    gap, (low, high) = optimality_gap([[1.1, 1.2, 1.3]])
    assert (gap, low, high) == pytest.approx((0, 0, 4.303 * 0.1 / np.sqrt(3)))


def test_smoothing_weighs_each_value_by_its_episodes():
    curve = np.arange(2.0), np.array([1.0, 0.0]), np.array([1.0, 99.0])
    assert resampled([curve], 100)[1].tolist() == [[0.01]]


def test_the_bootstrap_interval_is_that_of_the_exact_distribution():
    # The ones among four draws are Binomial(4, 1/4): P(0) = 32%, P(>=3) = 5.1% and P(4) = 0.4%.
    found = estimate([0, 0, 0, 1], "bootstrap")
    assert (found.mean, found.mean_interval) == (0.25, (0, 0.75))
    assert (found.iqm, found.iqm_interval) == (0, (0, 1))  # three ones fill the middle half


@pytest.mark.parametrize("interval", ["t", "bootstrap"])
def test_the_interval_of_many_seeds_is_the_normal_one(interval):
    low, high = estimate(list(range(100)), interval).mean_interval
    margin = 1.96 * np.sqrt((100**2 - 1) / 12 / 100)
    assert (low, high) == pytest.approx((49.5 - margin, 49.5 + margin), abs=0.25)


def test_an_estimate_repeats_whatever_the_order_of_the_seeds():
    values = [0.3, 1.7, -2.2, 5.1, 0.9, 3.3, 4.25]
    assert estimate(values, "bootstrap") == estimate(values[::-1], "bootstrap")


def test_one_seed_has_no_interval():
    found = estimate([3.0])
    assert (found.mean, found.iqm, found.mean_interval, found.iqm_interval) == (3, 3, None, None)
    assert over_tasks([[1, 2], [3]]).mean_interval is None
    assert improvement([[1, 2]], [[0]]) == (1, None)


def test_a_band_is_the_interval_at_each_point():
    curves = np.array([[0, 5], [0, 5], [0, 5], [1, 5]])
    assert band(curves, "bootstrap").tolist() == [[0, 5], [0.75, 5]]
    margin = 3.182 * 0.5 / 2
    assert band(curves) == pytest.approx(np.array([[0.25 - margin, 5], [0.25 + margin, 5]]))


@pytest.mark.parametrize(("percent", "highest"), [(0, 400), (0.5, 200), (10, 10)])
def test_smoothing_is_a_mean_over_a_share_of_the_run(percent, highest):
    values = np.zeros(400)
    values[200] = 400
    assert resampled([(np.arange(400.0), values, np.ones(400))], percent)[1].max() == pytest.approx(
        highest
    )


def test_seeds_are_averaged_only_where_all_of_them_have_values():
    early = np.array([0.0, 10.0]), np.array([0.0, 10.0]), np.ones(2)
    late = np.array([4.0, 20.0]), np.array([0.0, 32.0]), np.ones(2)
    x, seeds = resampled([early, late])
    assert (x[0], x[-1]) == (4, 10)
    assert seeds[:, [0, -1]].tolist() == [[4, 10], [0, 12]]
