"""No interval claims more than its items and seeds show."""

import numpy as np
import pytest
from bench.attacks.privacy.intervals import of_auc, of_mean
from made_up_records import ITEMS, record
from scipy import stats

import bench
from bench.metrics.scores import figures


def test_halves_that_are_told_apart_perfectly_leave_the_auc_in_doubt():
    few, many = (of_auc(np.arange(n) + n, np.arange(n)) for n in (8, 200))
    assert few[0] < 0.8 < 0.98 < many[0] < few[1] == many[1] == 1
    assert of_auc(np.arange(8), np.arange(8) + 8) == pytest.approx((0, 1 - few[0]))


def test_the_interval_of_a_high_auc_covers_it():
    draws, true = np.random.default_rng(0), 0.98
    shift = stats.norm.ppf(true) * 2**0.5
    found = [of_auc(draws.normal(shift, 1, 10), draws.normal(0, 1, 10)) for _ in range(300)]
    assert np.mean([low <= true <= high for low, high in found]) > 0.93


def test_a_mean_of_equal_values_gets_the_interval_of_a_count_of_none():
    assert of_mean(np.zeros(20), 0, 1) == pytest.approx(tuple(stats.binomtest(0, 20).proportion_ci()))


def test_only_an_exact_copy_has_an_interval_of_no_width():
    whole = record("solid", "sem", 1.0)
    unseen = stats.binomtest(0, 2 * ITEMS).proportion_ci().high
    assert figures(whole.scores, whole.items).interval == pytest.approx((1 - unseen / 0.75, 1))
    assert figures(whole.scores, whole.items, exact=True).interval == (1, 1)


def test_a_mean_over_seeds_shows_their_spread():
    values = (0.2, 0.5, 0.8)
    (board,) = bench.leaderboard([record("solid", "sem", value, seed=i) for i, value in enumerate(values)]).boards
    low, high = board.rows[0].strongest.interval
    assert (low, high) == pytest.approx(stats.t.interval(0.95, 2, 0.5, stats.sem(values)), abs=0.1)


def test_the_published_privacy_tables_show_no_interval_without_width():
    tables = [table for table in bench.leaderboard("published").games if table.attack == "mia"]
    widths = [high - low for table in tables for row in table.rows for low, high in row.intervals.values()]
    assert min(widths) > 0.005
