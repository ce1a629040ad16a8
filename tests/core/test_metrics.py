import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.cells.metrics import Swap, measure_true_parts
from cfxlab.core.metrics import (
    SHARE,
    Metric,
    MetricCatalog,
    compute_paired_difference,
    compute_wilson_interval,
    summarize_measures,
)

CATALOG = MetricCatalog([Metric("fraction", "Fraction", unit=SHARE)])


def to_pairs(values):
    return np.stack([values, np.ones(len(values))], axis=1)


def test_summarize_measures_ratio_matches_scipy_bootstrap():
    rng = np.random.default_rng(1)
    edit_counts = rng.integers(1, 6, 300)
    match_counts = rng.binomial(edit_counts, 0.6)
    pairs = zip(match_counts, edit_counts, strict=True)
    actual = summarize_measures(({"same_kp": pair} for pair in pairs), MetricCatalog())
    expected = scipy.stats.bootstrap(
        (match_counts, edit_counts), lambda a, b: a.sum() / b.sum(), paired=True, method="percentile", rng=rng
    )
    assert actual["same_kp"] == match_counts.sum() / edit_counts.sum()
    assert (actual["same_kp_low"], actual["same_kp_high"]) == pytest.approx(expected.confidence_interval, abs=0.005)


def test_summarize_measures_zero_denominator_returns_none():
    assert summarize_measures([{"same_kp": (0, 0)}], MetricCatalog()) == {"same_kp": None}


@given(st.integers(1, 41), st.integers(0, 40))
def test_summarize_measures_binary_outcomes_matches_wilson_interval(success_count, failure_count):
    pairs = [(1, 1)] * success_count + [(0, 1)] * failure_count + [(0, 0)]
    actual = summarize_measures([{"fraction": pair} for pair in pairs], CATALOG)
    expected = scipy.stats.binomtest(success_count, success_count + failure_count).proportion_ci(method="wilson")
    assert (actual["fraction_low"], actual["fraction_high"]) == pytest.approx(expected)


@pytest.mark.parametrize("query_count", [3, 10, 100])
@pytest.mark.parametrize("fraction", [0.5, 0.95])
def test_summarize_measures_clustered_edits_interval_covers_true_fraction(query_count, fraction):
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(300):
        edit_counts = rng.integers(1, 6, query_count)
        match_counts = rng.binomial(edit_counts, rng.beta(2 * fraction, 2 * (1 - fraction), query_count))
        pairs = zip(match_counts, edit_counts, strict=True)
        summary = summarize_measures(({"fraction": pair} for pair in pairs), CATALOG)
        covered_count += summary["fraction_low"] <= fraction <= summary["fraction_high"]
    assert covered_count >= 0.89 * 300


def test_measure_true_parts_one_edit_on_differing_part_counts_half():
    parts = np.zeros((3, 2, 2, 2), bool)
    parts[0, 0, 0, 1] = True
    parts[0, 1, 1, 0] = True
    swap = Swap(
        edits=[(1, 7), (2, 0)],
        flipped=True,
        target=1,
        grid=(2, 2),
        parts=parts,
        differing=np.array([True, False]),
        composite=None,
        classify=None,
    )
    assert measure_true_parts([swap]) == [{"true_part": (1, 2)}]


def test_paired_difference_continuous_values_matches_paired_t_test():
    rng = np.random.default_rng(0)
    before = rng.normal(5, 2, 200)
    after = before + rng.normal(0.3, 0.5, 200)
    difference, *interval = compute_paired_difference(to_pairs(before), to_pairs(after))
    assert difference == pytest.approx((after - before).mean())
    assert interval == pytest.approx(scipy.stats.ttest_rel(after, before).confidence_interval(), abs=0.01)


def test_paired_difference_three_identical_outcomes_has_wide_interval():
    _, low, high = compute_paired_difference(np.ones((3, 2)), np.ones((3, 2)))
    assert low < -0.3
    assert high > 0.3


@pytest.mark.parametrize("query_count", [5, 30, 300])
def test_paired_difference_binary_outcomes_interval_covers_true_difference(query_count):
    rng = np.random.default_rng(0)
    outcome_pairs = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
    covered_count = 0
    for _ in range(400):
        first, second = outcome_pairs[rng.choice(4, query_count, p=[0.7, 0.15, 0.05, 0.1])].T
        _, low, high = compute_paired_difference(to_pairs(first), to_pairs(second))
        covered_count += low <= 0.1 <= high
    assert covered_count >= 0.92 * 400


def test_summarize_measures_groups_of_copies_equal_one_query_each():
    rows = [{"fraction": (index % 3 == 0, 1), "edits": (index % 5, 1)} for index in range(12)]
    groups = [str(index) for index in range(12)]
    assert summarize_measures(rows * 8, CATALOG, groups * 8) == pytest.approx(summarize_measures(rows, CATALOG))
    assert summarize_measures(rows, CATALOG, [None] * 6 + groups[6:]) == summarize_measures(rows, CATALOG)


def test_summarize_measures_single_group_counts_as_one_query():
    summary = summarize_measures([{"fraction": (1, 1), "edits": (2, 1)}] * 40, CATALOG, ["patient"] * 40)
    assert summary == summarize_measures([{"fraction": (1, 1), "edits": (2, 1)}], CATALOG)


@pytest.mark.parametrize("second", [[1, 1, 0, 1, 1, 0], [0, 1, 0, 0, 1, 1], [3, 1, 4, 1, 5, 9]])
def test_compute_paired_difference_groups_of_copies_equal_one_query_each(second):
    first = [0, 1, 0, 0, 1, 1]
    actual = compute_paired_difference(to_pairs(first * 10), to_pairs(second * 10), list("abcdef") * 10)
    assert actual == pytest.approx(compute_paired_difference(to_pairs(first), to_pairs(second)))


@pytest.mark.parametrize("group_count", [5, 30])
def test_intervals_correlated_groups_cover_true_values(group_count):
    rng = np.random.default_rng(0)
    coverage = []
    for _ in range(300):
        indices = np.repeat(np.arange(group_count), rng.integers(1, 30, group_count))
        # The means of the two beta distributions are 0.6 and 0.8.
        first, second = (
            to_pairs(rng.random(len(indices)) < rng.beta(a, b, group_count)[indices]) for a, b in ((1.5, 1), (2, 0.5))
        )
        groups = list(map(str, indices))
        low, high = compute_wilson_interval(first, groups)
        _, difference_low, difference_high = compute_paired_difference(first, second, groups)
        _, naive_low, naive_high = compute_paired_difference(first, second)
        coverage.append([low < 0.6 < high, difference_low < 0.2 < difference_high, naive_low < 0.2 < naive_high])
    fraction_coverage, difference_coverage, naive_coverage = np.mean(coverage, axis=0)
    assert min(fraction_coverage, difference_coverage) > 0.91
    assert naive_coverage < 0.75
