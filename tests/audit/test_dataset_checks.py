"""The checks for a dataset's own faults, on small synthetic datasets with known faults."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from cfxlab.audit.dataset_checks.checks import find_dataset_issues
from cfxlab.audit.dataset_checks.sections import build_issue_sections
from cfxlab.data.base import Dataset, Sample
from cfxlab.data.duplicates import find_duplicate_clusters
from cfxlab.models.labels import NO_CLASS
from cfxlab.utils.cache import Cache


def create_dataset(count=80, class_count=2, seed=0):
    """Return distinct images, with alternating labels, whose first half is the training split."""
    rng = np.random.default_rng(seed)
    images = [Image.fromarray(rng.integers(0, 255, (4, 4, 3), np.uint8)).resize((32, 32)) for _ in range(count)]
    samples = [
        Sample(str(index), index % class_count, "train" if index < count // 2 else "test", picture=image)
        for index, image in enumerate(images)
    ]
    return Dataset([f"class {label}" for label in range(class_count)], samples)


def create_scores(dataset, separation, seed=0):
    """Return Gaussian vectors by sample, in which the label's component is higher by `separation`."""
    rng = np.random.default_rng(seed)
    means = separation * np.eye(len(dataset.classes))
    return {sample: rng.normal(means[sample.label]) for sample in dataset.samples}


@pytest.fixture
def find_issues(tmp_path):
    def find_issues(dataset, logits=None, **options):
        logits = logits or create_scores(dataset, 8)
        cache = Cache(tmp_path / "cache")
        return find_dataset_issues(
            dataset,
            cache,
            find_duplicate_clusters(dataset, dataset.samples, cache),
            class_names=dataset.classes,
            get_true_label=lambda sample: NO_CLASS if sample.label is None else sample.label,
            predict_logits=lambda samples: np.stack([logits[sample] for sample in samples]),
            **options,
        )

    return find_issues


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("separation", [0, 1, 2, 3, 8])
def test_find_dataset_issues_clean_data_returns_none_at_any_accuracy(find_issues, class_count, separation):
    dataset = create_dataset(600, class_count)
    assert find_issues(dataset, create_scores(dataset, separation)) == []


def test_find_dataset_issues_unlabeled_nan_or_one_hot_logits_returns_none(find_issues):
    dataset = create_dataset(200)
    one_hot = {sample: np.eye(2)[(sample.label + (int(sample.id) % 11 == 0)) % 2] for sample in dataset.samples}
    assert find_issues(dataset, one_hot) == []
    assert find_issues(dataset, dict.fromkeys(dataset.samples, np.full(2, np.nan))) == []
    for sample in dataset.samples:
        sample.label = None
    assert find_issues(dataset, one_hot) == []


@pytest.mark.parametrize(("count", "is_blocking"), [(2, False), (12, True)])
def test_find_dataset_issues_copies_across_split_lists_both_sides(find_issues, count, is_blocking):
    dataset = create_dataset()
    for index in range(count):
        dataset.samples[40 + index].picture = ImageOps.mirror(dataset.samples[index].picture)
    (issue,) = find_issues(dataset)
    assert (issue.kind, issue.is_blocking) == ("duplicates", is_blocking)
    assert set(issue.images) == {str(offset + index) for offset in (0, 40) for index in range(count)}
    assert issue.sentence.startswith(f"{count} of 40 test images")
    assert json.loads(json.dumps(issue.to_json()))["images"] == issue.images


def test_find_dataset_issues_copies_within_test_split_reports_distinct_count(find_issues):
    dataset = create_dataset()
    for sample in dataset.samples[42:]:
        sample.picture = dataset.samples[40 + sample.label].picture
    (issue,) = find_issues(dataset)
    assert (issue.kind, issue.sentence) == ("duplicates", "The 40 test images hold only 2 distinct ones.")


def test_find_dataset_issues_copies_with_different_labels_reports_label_error(find_issues):
    dataset = create_dataset()
    dataset.samples[1].picture = dataset.samples[0].picture
    assert [(issue.kind, issue.images) for issue in find_issues(dataset)] == [("label_error", ["0", "1"])]


def test_find_dataset_issues_groups_across_split_reports_worst_class(find_issues):
    dataset = create_dataset()
    for index, sample in enumerate(dataset.samples):
        sample.group = f"patient {index % 40 if index % 4 == 1 else index}"
    (issue,) = find_issues(dataset)
    assert (issue.kind, issue.is_blocking) == ("group_leak", True)
    assert issue.images == [str(index + offset) for index in range(1, 40, 4) for offset in (40, 0)]
    assert "In class 1, 10 of 20 do." in issue.sentence


@pytest.mark.parametrize(
    ("suffix", "transform", "phrase"),
    [
        ("png", lambda image, _: image, "are PNG files"),
        ("jpg", lambda image, _: image.convert("L"), "are grayscale"),
        ("jpg", lambda image, _: image.convert("L").convert("RGB"), "have no color"),
        ("jpg", lambda image, _: image.resize((40, 40)), "are 40 × 40 pixels"),
        ("jpg", lambda image, index: image.resize((33 + index, 32)), "have a longer side of over 32"),
    ],
)
def test_find_dataset_issues_one_class_stored_differently_blocks(find_issues, tmp_path, suffix, transform, phrase):
    dataset = create_dataset(60, 3)
    for index, sample in enumerate(dataset.samples):
        sample.path = tmp_path / f"{index}.{'jpg' if sample.label else suffix}"
        (sample.picture if sample.label else transform(sample.picture, index)).save(sample.path)
    (issue,) = find_issues(dataset)
    assert (issue.kind, issue.is_blocking) == ("source_confound", True)
    assert f"In class 0, 20 of 20 images (100%) {phrase}" in issue.sentence
    assert issue.images == [sample.id for sample in dataset.samples if sample.label == 0]


@pytest.mark.parametrize(("fractions", "expected"), [((0.5, 0.5), []), ((0.6, 0.45), []), ((0.6, 0), [False])])
def test_find_dataset_issues_partial_size_difference_reports_only_if_material(find_issues, fractions, expected):
    dataset = create_dataset(400)
    rng = np.random.default_rng(0)
    for sample in dataset.samples:
        sample.picture = sample.picture.resize((48, 48)) if rng.random() < fractions[sample.label] else sample.picture
    assert [issue.is_blocking for issue in find_issues(dataset)] == expected


def test_find_dataset_issues_size_differs_between_two_groups_returns_none(find_issues):
    dataset = create_dataset()
    for sample in dataset.samples:
        sample.group = f"{sample.split} video {sample.label}"
        sample.picture = sample.picture.resize((32 + sample.label, 32))
    assert find_issues(dataset) == []


@pytest.mark.parametrize("is_model_wrong", [False, True])
def test_find_dataset_issues_confident_mistakes_reports_only_wrong_labels(find_issues, is_model_wrong):
    dataset = create_dataset(400, 4)
    logits = create_scores(dataset, 8)
    features = create_scores(dataset, 4, seed=1)
    changed = dataset.samples[200::11]
    for sample in changed:
        if is_model_wrong:
            logits[sample] = np.roll(logits[sample], 1)
        else:
            sample.label = (sample.label + 1) % 4
    issues = find_issues(dataset, logits, embed_samples=lambda samples: np.stack(list(map(features.get, samples))))
    assert [issue.kind for issue in issues] == ([] if is_model_wrong else ["label_error"])
    for issue in issues:
        assert set(issue.images) <= {sample.id for sample in changed} and len(issue.images) > 0.7 * len(changed)
        (section,) = build_issue_sections(issues, dataset)
        sample = dataset.samples[int(issue.images[0])]
        expected = [sample.id, f"Label: class {sample.label}", f"Prediction: class {(sample.label - 1) % 4}"]
        assert section.pictures[0].caption.splitlines() == expected
