import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfxlab.audit.holdout import Holdout
from cfxlab.audit.selection import select_classes
from cfxlab.data.base import Dataset, Sample
from cfxlab.errors import UserError

CLASS_COUNT = 100
CLASSES = [f"class {label}" for label in range(CLASS_COUNT)]


def predict_logits(samples):
    """Return correct logits that confuse class 70 with 40, and to a lesser degree class 6 with 5."""
    logits = 10 * torch.eye(CLASS_COUNT)
    logits[70, 40] = 9
    logits[6, 5] = 7
    return logits[[sample.label for sample in samples]]


def select(sizes, test_count, unit_size=1, **options):
    """Select from classes of `sizes`, whose first `test_count` images are held out, and return the units too."""
    samples = {
        (label, index): Sample(f"{label}/{index}", label, "test" if index < test_count else "train")
        for label, size in enumerate(sizes)
        for index in range(size)
    }
    units = {sample: samples[label, index - index % unit_size] for (label, index), sample in samples.items()}
    dataset = Dataset(CLASSES, list(samples.values()))
    holdout = Holdout([], units, dataset.split("test"), "")
    options = {"requested_classes": [], "limit": 400, "seed": 0} | options
    return select_classes(dataset, holdout, CLASSES, predict_logits, **options), units


def test_select_classes_by_default_ranks_by_confusion_within_limit():
    selection, _ = select([60] * CLASS_COUNT, 9, limit=160)
    assert [set(list(selection.positives)[:2]), set(list(selection.positives)[2:])] == [{40, 70}, {5, 6}]
    assert selection.unaudited_count == 96
    for split in selection.positives.values():
        assert len(split.discovery_samples) + len(split.test_samples) == 40
        assert [sample.split for sample in split.test_samples[:9]] == ["test"] * 9
    assert len({sample.label for sample in selection.negatives[70].discovery_samples}) == 32


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(36, 150), min_size=2, max_size=5), st.integers(0, 150), st.integers(1, 3), st.integers(1, 500)
)
def test_select_classes_any_sizes_use_each_unit_once(sizes, test_count, unit_size, limit):
    selection, units = select(sizes, test_count, unit_size, limit=limit)
    samples = [*selection.discovery_samples, *selection.test_samples]
    assert len({units[sample] for sample in samples}) == len(samples)
    for target, split in selection.positives.items():
        assert min(len(split.discovery_samples), len(split.test_samples)) >= 6
        assert target not in {sample.label for sample in selection.negatives[target].test_samples}


def test_select_classes_copies_of_two_images_are_rejected():
    with pytest.raises(UserError, match=r"has 2\. Copies of an image count once"):
        select([40, 40], 10, unit_size=20)
