"""The pool's places, scores and ratings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mappo.algorithm.sides import find_sides, margins, score
from mappo.league.pool import EMPTY, free_place
from mappo.league.standings import Standings
from tests.test_names import spec_of


def games(random, lead, advantage=0):
    """256 for each side that the opponent plays. Side 0 has an advantage, in points."""
    side = np.arange(512) % 2
    chance = 1 / (1 + 10 ** (-(np.where(side == 1, lead, -lead) + advantage) / 400))
    first = np.where(random.random(512) < chance, 1.0, -1.0)
    return side, np.stack([first, -first], 1)


def test_ratings_recover_known_strengths_from_simulated_games():
    random, strengths = np.random.default_rng(0), [0, 100, 250, 300, 280, 450, 600]
    standings = Standings(7, 7, 2, 2, half_life=1)
    for member, strength in enumerate(strengths):
        for earlier in range(member):
            standings.add(earlier, *games(random, strength - strengths[earlier]), steps=member)
        standings.rate(member)
        standings.enter(member)
    assert standings.ratings == pytest.approx(strengths, abs=30)


def test_old_games_do_not_hold_the_rating_back_when_a_few_new_ones_join_them():
    standings, side = Standings(1, 1, 2, 2, half_life=1), np.arange(64) % 2
    wins = np.where(side[:, None] == [1, 0], 1.0, -1.0)
    standings.add(0, np.tile(side, 3), np.tile(-wins, (3, 1)), steps=0)
    standings.add(0, side, wins * np.repeat([1, 1, 1, -1], 16)[:, None], steps=5000)
    for _ in range(5):
        standings.rate(5000)
    assert standings.rating == pytest.approx(400 * np.log10(3), abs=1)
    assert standings.scores[0] == 48 / 256


def test_a_draw_counts_half_a_win_in_the_rating():
    standings, side = Standings(1, 1, 2, 2, half_life=1), np.arange(500) % 2
    won = np.arange(500) % 5 == 0  # and the rest are drawn
    standings.add(0, side, np.where(side[:, None] == [1, 0], 1.0, -1.0) * won[:, None], steps=0)
    for _ in range(5):
        standings.rate(0)
    assert (standings.scores[0], standings.rating) == pytest.approx((0.6, 70.4), rel=0.001)


def test_a_side_that_always_earns_more_does_not_decide_the_score():
    standings, side = Standings(1, 1, 2, 2, half_life=1), np.array([0, 0, 1, 1])
    standings.add(0, side, np.array([[10, -10], [30, -30], [20, -20], [40, -40]]), 0)
    assert standings.scores[0] == 0.75  # of the learner's 20 and 40 against 10 and 30


@given(*[st.lists(st.sampled_from([-2.0, -1.0, 0.0, 1.0]), min_size=1, max_size=9)] * 2)
def test_the_score_is_the_share_of_wins_and_half_that_of_draws_over_both_seats(mine, theirs):
    mine, theirs = np.array(mine), np.array(theirs)
    seats = [(x > 0).mean() + (x == 0).mean() / 2 for x in (mine, -theirs)]
    assert score(mine, theirs) == pytest.approx(np.mean(seats))


def test_margins_by_hand():
    assert margins(np.array([[3.0, 1.0, -1.0]])).tolist() == [[3, 0, -3]]


@given(st.integers(2, 16), st.integers(1, 200))
def test_the_pool_keeps_its_first_and_its_newest_snapshot(size, count):
    taken = np.full(size, EMPTY)
    for now in range(count):
        taken[free_place(taken, now)] = now
    kept = np.sort(taken[taken != EMPTY])
    assert (kept[0], kept[-1], len(set(kept))) == (0, count - 1, min(size, count))


@pytest.mark.parametrize(
    ("agents", "teams", "turns", "sides"),
    [
        (["red_0", "red_1", "blue_0"], None, False, {"red": 2, "blue": 1}),
        (["team_0_a_0", "team_0_a_1", "team_1_a_0"], None, False, {"team_0_a": 2, "team_1_a": 1}),
        (["p_0", "p_1"], None, False, {"p_0": 1, "p_1": 1}),
        (["p_0", "p_1", "p_2"], None, True, {"p_0": 1, "p_1": 1, "p_2": 1}),
        (["p_0", "p_1", "p_2"], {"a": ["p_0"], "b": ["p_[12]"]}, True, {"a": 1, "b": 2}),
    ],
)
def test_sides_go_by_teams_then_names_then_turns(agents, teams, turns, sides):
    found, _ = find_sides(spec_of(agents), None, teams, turns)
    assert {name: len(members) for name, members in found.items()} == sides
