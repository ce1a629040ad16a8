"""Logistic regression on a subsample."""

import pytest
import torch
from torch.nn import functional as F

from cfxlab.training.logistic import fit_logistic_regression, fit_on_subsample


def create_clusters(class_fractions, separation, dimension=16, row_count=9000):
    labels = torch.multinomial(torch.tensor(class_fractions), row_count, replacement=True)
    noise = torch.randn(row_count, dimension)
    return noise + separation * torch.randn(len(class_fractions), dimension)[labels], labels


class FeatureLoader:
    """A `load_features` callback that records the requested rows."""

    def __init__(self, features):
        self.features = features
        self.requested_rows = []

    def __call__(self, rows):
        self.requested_rows.extend(rows)
        return self.features[list(rows)]


@pytest.mark.parametrize(("separation", "dimension", "max_sample_size"), [(1.5, 16, 500), (0.2, 64, 4000)])
def test_fit_on_subsample_grows_until_accuracy_is_within_tolerance(separation, dimension, max_sample_size):
    features, labels = create_clusters([0.5, 0.3, 0.2], separation, dimension)
    loader = FeatureLoader(features)

    def compute_test_accuracy(weight, bias):
        return (F.linear(features[4000:], weight, bias).argmax(1) == labels[4000:]).float().mean()

    weight, bias, sample_size = fit_on_subsample(loader, labels[:4000], 3, 0.01)
    min_accuracy = compute_test_accuracy(*fit_logistic_regression(features[:4000], labels[:4000], 3)) - 0.01
    assert len(loader.requested_rows) == len(set(loader.requested_rows)) == sample_size <= max_sample_size
    assert compute_test_accuracy(weight, bias) > min_accuracy
    # Only in the second case is the initial sample size insufficient.
    initial_accuracy = compute_test_accuracy(*fit_logistic_regression(features[:500], labels[:500], 3))
    assert (initial_accuracy < min_accuracy) == (max_sample_size > 500)


@pytest.fixture
def rare_class_data():
    """Features and labels in which only the first three rows have class 2."""
    features, labels = create_clusters([0.6, 0.4], 3)
    labels[:3] = 2
    return features, labels


def test_fit_on_subsample_rare_class_is_in_initial_sample(rare_class_data):
    features, labels = rare_class_data
    loader = FeatureLoader(features)
    fit_on_subsample(loader, labels, 3, 0.5)
    assert len(loader.requested_rows) == 500
    assert {0, 1, 2} <= set(loader.requested_rows)
    assert (labels[loader.requested_rows] == 0).float().mean() == pytest.approx(0.6, abs=0.02)


def test_fit_on_subsample_zero_tolerance_uses_all_rows(rare_class_data):
    features, labels = rare_class_data
    weight, _, sample_size = fit_on_subsample(FeatureLoader(features), labels, 3, 0)
    assert sample_size == 9000
    assert torch.equal(weight, fit_logistic_regression(features, labels, 3)[0])
