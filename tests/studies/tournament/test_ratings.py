from itertools import combinations
from math import log, log10, sqrt

import numpy as np
import pytest
from torch import from_numpy, special

from mappo.studies.tournament.ratings import ELO, Comparison, fit

STRENGTHS = np.array([-250.0, -100, 0, 50, 300])


def compared(first, second, winners=True):
    """From the results of one entrant in the first seat, and of the other in the first seat."""
    return Comparison([(first, second), (-second, -first)], 2 * len(first), winners)


def won_or_lost(random, episodes, strengths=STRENGTHS):
    def games(lead):
        return np.where(random.random(episodes) < 1 / (1 + 10 ** (-lead / 400)), 1.0, -1.0)

    pairs = combinations(enumerate(strengths), 2)
    return {(i, j): compared(games(a - b), games(b - a)) for (i, a), (j, b) in pairs}


def with_shared_luck(random, episodes):
    """Points, of which a part comes from a deal that all lineups share.

    The difference of two Gumbel draws is logistic, so the better of two independent games follows
    the Elo curve. A normal part turns the deal into a Gumbel draw, through their quantiles.
    """
    deal = random.normal(size=episodes)

    def games(strength):
        normal = 0.8 * deal + 0.6 * random.normal(size=episodes)
        return strength / ELO - np.log(-np.log(special.ndtr(from_numpy(normal)).numpy()))

    pairs = combinations(enumerate(STRENGTHS), 2)
    return {(i, j): compared(games(a), games(b), winners=False) for (i, a), (j, b) in pairs}


@pytest.mark.parametrize("games", [won_or_lost, with_shared_luck])
def test_ratings_recover_known_strengths(games):
    found = fit(5, games(np.random.default_rng(0), 10_000))
    assert found.ratings == pytest.approx(STRENGTHS, abs=5)


@pytest.mark.parametrize("games", [won_or_lost, with_shared_luck])
def test_the_intervals_cover_the_truth_95_times_in_100(games):
    random = np.random.default_rng(0)
    fits = [fit(5, games(random, 100)) for _ in range(200)]
    covered = [(x.intervals[:, 0] < STRENGTHS) & (x.intervals[:, 1] > STRENGTHS) for x in fits]
    assert 0.93 < np.mean(covered) < 0.975


def drawn_mostly(random, won, lost, episodes=100):
    one, other = random.choice([1.0, 0, -1], (2, episodes), p=[won, 1 - won - lost, lost])
    return {(0, 1): compared(one, -other)}


@pytest.mark.parametrize(("won", "lost"), [(0.2, 0), (0.01, 0), (0.02, 0), (0.995, 0.004)])
def test_the_intervals_hold_where_wins_or_losses_are_rare(won, lost):
    random, score = np.random.default_rng(0), 0.5 + (won - lost) / 2
    low, high = np.array(
        [fit(2, drawn_mostly(random, won, lost)).intervals[0] for _ in range(300)]
    ).T
    truth = 200 * log10(score / (1 - score))
    assert ((low < truth) & (truth < high)).mean() >= 0.93


def test_neither_the_order_of_the_entrants_nor_that_of_the_games_matters():
    random = np.random.default_rng(0)
    games, place, order = won_or_lost(random, 30), random.permutation(5), random.permutation(30)
    shuffled = {}
    for (i, j), each in reversed(games.items()):
        first, second = each.margins[0]
        shuffled[place[j], place[i]] = compared(second[order], first[order])
    one, other = fit(5, games), fit(5, shuffled)
    assert other.ratings[place] == pytest.approx(one.ratings, abs=1e-6)
    assert other.intervals[place] == pytest.approx(one.intervals, abs=1e-6)


def test_two_entrants_by_hand():
    first, second = np.array([1.0, 1, 1, -1]), np.array([-1.0, -1, 1, -1])  # 6 wins of 8
    gap = 400 * log10(6.5 / 2.5)
    assert fit(2, {(0, 1): compared(first, second)}).ratings == pytest.approx([gap / 2, -gap / 2])


def test_one_who_never_loses_has_a_finite_rating_and_a_wide_interval():
    found = fit(2, {(0, 1): compared(np.ones(100), -np.ones(100))})
    assert found.ratings[0] == pytest.approx(ELO * log(200.5 / 0.5) / 2)
    # The usual error of log odds with half a count added to each outcome.
    margin = 1.984 * ELO * sqrt(1 / 200.5 + 1 / 0.5) / 2
    low, high = found.intervals[0] - found.ratings[0]
    assert -low == pytest.approx(margin, rel=0.015) and high > 1.5 * margin


def test_a_long_ladder_of_sure_wins_stays_finite_and_in_order():
    found = fit(30, won_or_lost(np.random.default_rng(0), 100, np.arange(30) * 3000.0))
    assert (np.diff(found.ratings) > 100).all()
    assert np.isfinite(found.intervals).all()


def test_entrants_that_nothing_links_are_rated_apart():
    wins = compared(np.ones(5), -np.ones(5))
    found = fit(5, {(0, 2): wins, (3, 1): wins})
    assert found.ratings == pytest.approx(found.ratings[0] * np.array([1, -1, -1, 1, 0]))
    assert [np.flatnonzero(x).tolist() for x in found.linked] == [
        [0, 2],
        [1, 3],
        [0, 2],
        [1, 3],
        [4],
    ]
