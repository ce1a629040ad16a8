"""Preparing a classifier for a dataset: its fingerprint, its cache key and its cached features."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import cfxlab
from cfxlab.training import logistic
from cfxlab.training.prepare import prepare_classifier
from tests.models.networks import (
    IDENTITY_PREPROCESS,
    HubViT,
    Net,
    create_noise_image,
    load_test_classifier,
    open_dataset,
    split_classifier,
)


@pytest.mark.parametrize("network_class", [Net, HubViT])
def test_prepare_classifier_second_call_reuses_key_and_features(image_root, network_class, capsys):
    dataset, cache, device = open_dataset(image_root)
    classifier = prepare_classifier(load_test_classifier(network_class(), fit=True), dataset, cache, device)
    fingerprint = classifier.fingerprint
    key = classifier.key
    feature_bytes = cache.get_sizes()["features"]
    split = split_classifier(copy.deepcopy(classifier), dataset, cache, device)
    split.features.predictor.fill(dataset.split("train"))
    assert (split.classifier.fingerprint, split.classifier.key) == (fingerprint, key)
    assert cache.get_sizes()["features"] == feature_bytes > 0
    assert capsys.readouterr().err.count("Preprocessing") == 1

    next(classifier.parameters()).mul_(2)
    classifier = prepare_classifier(classifier, dataset, cache, device)
    assert not classifier.fingerprint.matches(fingerprint)
    assert classifier.key != key


@pytest.mark.parametrize("fit", [False, True])
def test_prepare_classifier_leaves_argument_unchanged(image_root, fit):
    classifier = load_test_classifier(Net(), fit=fit)
    spec = classifier.spec
    state = copy.deepcopy(classifier.state_dict())
    prepared = prepare_classifier(classifier, *open_dataset(image_root))
    assert classifier.spec == spec
    torch.testing.assert_close(classifier.state_dict(), state, rtol=0, atol=0)
    assert len(prepared.classes) == 3
    assert (prepared.fit_provenance is not None) == fit


def test_prepare_classifier_fitted_fingerprint_ignores_rounding_but_not_images(image_root, monkeypatch):
    net = Net()

    def fit_classifier(cache_name):
        return prepare_classifier(load_test_classifier(net, fit=True), *open_dataset(image_root, cache_name))

    original = fit_classifier("first")
    fit_exactly = logistic.fit_logistic_regression
    monkeypatch.setattr(
        logistic, "fit_logistic_regression", lambda *args: [1.001 * parameter for parameter in fit_exactly(*args)]
    )
    perturbed = fit_classifier("second")
    assert original.fingerprint.matches(perturbed.fingerprint)
    assert not torch.equal(original.network.fc.weight, perturbed.network.fc.weight)

    dataset, _, _ = open_dataset(image_root)
    create_noise_image(np.random.default_rng(0), 32, 32).save(dataset.split("train")[0].path)
    assert not original.fingerprint.matches(fit_classifier("first").fingerprint)


@pytest.mark.parametrize(
    "options", [{"classes": ["b", "a", "c"]}, {"preprocess": IDENTITY_PREPROCESS | {"resize": 36}}]
)
def test_prepare_classifier_other_classes_or_preprocessing_change_fingerprint(image_root, options):
    net = Net()
    original = split_classifier(load_test_classifier(net), *open_dataset(image_root))
    changed = split_classifier(load_test_classifier(net, **options), *open_dataset(image_root))
    assert not original.classifier.fingerprint.matches(changed.classifier.fingerprint)
    assert original.key != changed.key


def test_prepare_classifier_bce_loss_logs_multi_label_hint(image_root, capsys):
    net = Net()
    net.criterion = nn.BCEWithLogitsLoss()
    prepare_classifier(load_test_classifier(net), *open_dataset(image_root))
    assert "may be a multi-label model" in capsys.readouterr().err


def test_split_classifier_too_many_pairs_raises_before_fitting(image_root):
    dataset, cache, device = open_dataset(image_root)
    classifier = load_test_classifier(Net(), fit=True, preprocess={"size": 320})
    with pytest.raises(cfxlab.UserError, match="candidate pairs"):
        split_classifier(classifier, dataset, cache, device, max_distractors=20)
    assert cache.get_sizes()["features"] == 0
