"""Select and validate the samples that a network is trained on."""

from collections.abc import Sequence

from cfxlab.data.base import Dataset, Sample
from cfxlab.errors import require


def get_labeled_samples(dataset: Dataset, split: str) -> list[Sample]:
    """Return the samples of `split` that have a label."""
    return [sample for sample in dataset.split(split) if sample.label is not None]


def require_two_classes(train_samples: Sequence[Sample], operation: str) -> None:
    """Raise a `UserError` that names `operation` unless `train_samples` cover at least two classes."""
    class_count = len({sample.label for sample in train_samples})
    require(
        class_count > 1,
        f"{operation} needs labeled training images of at least two classes, but the dataset has {class_count}. "
        "Put the images in one subdirectory of dataset.root for each class.",
    )
