"""Run all checks of a dataset."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from torch import Tensor

from cfxlab.audit.dataset_checks.issues import CheckInputs, DatasetIssue
from cfxlab.audit.dataset_checks.label_errors import EmbeddingFunction, find_conflicting_labels, find_label_errors
from cfxlab.audit.dataset_checks.leaks import find_duplicate_leaks, find_group_leaks, find_repeated_test_images
from cfxlab.audit.dataset_checks.source_confounds import find_source_confounds
from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.arrays import to_numpy
from cfxlab.data.names import format_class_names
from cfxlab.data.summaries import load_image_summaries
from cfxlab.models.labels import NO_CLASS
from cfxlab.utils.cache import Cache


def find_dataset_issues(
    dataset: Dataset,
    cache: Cache,
    clusters: Sequence[Sequence[Sample]],
    *,
    class_names: Sequence[str],
    get_true_label: Callable[[Sample], int],
    predict_logits: Callable[[Sequence[Sample]], Tensor | np.ndarray],
    classified_samples: Sequence[Sample] | None = None,
    embed_samples: EmbeddingFunction | None = None,
) -> list[DatasetIssue]:
    """Find the faults of `dataset`, the blocking ones first.

    Args:
        dataset: The prepared dataset.
        cache: Holds the images' thumbnails and file properties.
        clusters: The result of `find_duplicate_clusters` for all of the dataset's samples.
        class_names: The model's class names.
        get_true_label: Returns a sample's index among them, or `NO_CLASS`.
        predict_logits: Returns the model's logits [n, classes]. It is called once, with `classified_samples`.
        classified_samples: The samples whose labels are checked against the model. The default is the test split.
        embed_samples: Returns features [n, d] from a network other than the model. It is called only if there seem to
            be label errors, with at most 120 samples.
    """
    labels = {sample: label for sample in dataset.samples if (label := get_true_label(sample)) != NO_CLASS}
    samples = dataset.split("test") if classified_samples is None else classified_samples
    samples = [sample for sample in dict.fromkeys(samples) if sample in labels]
    logits = to_numpy(predict_logits(samples)) if samples else np.empty((0, len(class_names)))
    is_finite = np.isfinite(logits).all(1)
    samples = list(compress(samples, is_finite))
    logits = logits[is_finite]
    inputs = CheckInputs(
        dataset=dataset,
        clusters=clusters,
        class_names=format_class_names(class_names),
        labels=labels,
        predictions=dict(zip(samples, logits.argmax(1).tolist(), strict=True)),
    )
    issues = [
        *find_source_confounds(inputs, load_image_summaries(dataset, dataset.samples, cache)),
        *find_group_leaks(inputs),
        *find_duplicate_leaks(inputs),
        *find_repeated_test_images(inputs),
        *find_label_errors(inputs, samples, logits, embed_samples),
        *find_conflicting_labels(inputs),
    ]
    return sorted(issues, key=lambda issue: not issue.is_blocking)
