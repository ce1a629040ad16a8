from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import special, stats

from cfxlab.audit.significance import ADDED, REMOVED, PairedTest, Trial, check_significance, compute_log_odds
from cfxlab.data.base import Sample


def create_paired_test(log_odds, donors=None, direction=ADDED):
    """Create a test of a cue of class 1, from the log-odds [n, 2] of the edits and their controls."""
    donors = range(len(log_odds)) if donors is None else donors
    trials = [Trial(None, Sample(str(donor), 1), None) for donor in donors]
    log_odds = np.asarray(log_odds, float)
    return PairedTest(
        SimpleNamespace(target=1, has_donors=True), direction, trials, (log_odds > 0).astype(int), log_odds
    )


def test_log_odds_any_logits_match_softmax():
    logits = 3 * torch.randn(20, 5, generator=torch.Generator().manual_seed(0))
    assert compute_log_odds(logits, 2) == pytest.approx(
        special.logit(logits.double().softmax(1)[:, 2].numpy()), abs=1e-4
    )


def test_paired_test_distinct_donors_match_paired_t_test():
    log_odds = np.random.default_rng(0).normal((1, 0), 1, (17, 2))
    addition = create_paired_test(log_odds)
    assert addition.p_value == pytest.approx(stats.ttest_rel(*log_odds.T, alternative="greater").pvalue)
    assert addition.logit_effect[1:] == pytest.approx(stats.ttest_rel(*log_odds.T).confidence_interval())
    assert addition.effect.value == pytest.approx((log_odds[:, 0] > 0).mean() - (log_odds[:, 1] > 0).mean())
    removal = create_paired_test(log_odds[:, ::-1], direction=REMOVED)
    assert [*removal.effect, *removal.logit_effect] == pytest.approx([*addition.effect, *addition.logit_effect])


def test_paired_test_repeated_donors_count_once():
    log_odds = np.random.default_rng(0).normal((1, 0), 1, (4, 2))
    repeated = create_paired_test(np.tile(log_odds, (10, 1)), [0, 1, 2, 3] * 10)
    assert repeated.logit_effect == pytest.approx(create_paired_test(log_odds).logit_effect)


def test_significance_null_cues_with_correlated_donors_are_rarely_reported():
    rng = np.random.default_rng(0)
    donors = np.arange(24) % 6

    def create_null_test():
        return create_paired_test(rng.normal(size=(24, 2)) + 3 * rng.normal(size=(6, 2))[donors], donors)

    assert sum(any(check_significance([create_null_test() for _ in range(5)])) for _ in range(100)) <= 8


def test_significance_dropped_tests_count_toward_false_discovery_rate():
    test = create_paired_test([[1, 0], [2, 0], [3, 0], [1, 0]])
    assert check_significance([test]) == [True]
    assert check_significance([test], dropped_count=9) == [False]
