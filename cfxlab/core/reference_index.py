"""Select reference images of each class, classifying the dataset lazily.

An image is classified only when a result depends on it, so the first explanation doesn't wait for the whole dataset.
The selection depends on the sample ids and the seed, and never on which images were classified before.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import compress, islice
from typing import Any

import numpy as np
from torch import Tensor

from cfxlab.core.metrics import Groups, compute_wilson_interval
from cfxlab.core.settings import POOLS
from cfxlab.core.targets import TargetSelector
from cfxlab.data.base import Dataset, Sample, shuffle_by_id
from cfxlab.inference.predictor import Predictor
from cfxlab.models.labels import NO_CLASS, create_true_label_getter
from cfxlab.training.prepare import compute_accuracy
from cfxlab.utils.cache import compute_hash

ACCURACY_SAMPLE_SIZE = 200  # test images that the accuracy is measured on
RUNNER_UP_SAMPLE_SIZE = 200  # a class can be a runner-up if one of this many of its images is classified correctly
UNLABELED_BLOCK_SIZE = 1000  # unlabeled images that are classified together to find reference images


def get_top_classes(logits: Tensor) -> np.ndarray:
    """Return the argmax [n] of `logits` [n, classes], with `NO_CLASS` for rows that are not finite."""
    return logits.argmax(1).where(logits.isfinite().all(1), NO_CLASS).cpu().numpy()


def predict_classes(predictor: Predictor, samples: Sequence[Sample]) -> np.ndarray:
    """Predict the classes [n] of one or more samples, given the predictor of their logits."""
    return get_top_classes(predictor.predict_on_host(samples))


def compute_accuracy_metrics(
    true_labels: Sequence[int], predictions: Sequence[int], *, total_count: int, groups: Groups | None = None
) -> dict[str, Any]:
    """Compute the accuracy. If it is measured on a subset of the test images, add an interval and a note.

    Args:
        true_labels: The class index of each evaluated image, or `NO_CLASS`.
        predictions: The predicted class index of each.
        total_count: The number of test images from which they were sampled.
        groups: The group of each evaluated image.
    """
    metrics: dict[str, Any] = {"accuracy": compute_accuracy(np.array(true_labels), np.array(predictions))}
    if metrics["accuracy"] is not None and len(true_labels) < total_count:
        rows = zip(true_labels, predictions, strict=True)
        pairs = np.array([(label == prediction, 1) if label != NO_CLASS else (0, 0) for label, prediction in rows])
        metrics["accuracy_low"], metrics["accuracy_high"] = compute_wilson_interval(pairs, groups)
        metrics["accuracy_note"] = f"A sample of {len(true_labels):,} of the {total_count:,} test photos"
    return metrics


class ReferenceIndex:
    """Finds correctly classified images of each class. An unlabeled image belongs to its predicted class.

    Args:
        dataset: The dataset to draw from.
        classes: The model's class names.
        predict: Returns the predicted class indices [n] of a batch of samples.
    """

    def __init__(
        self, dataset: Dataset, classes: Sequence[str], predict: Callable[[Sequence[Sample]], np.ndarray]
    ) -> None:
        self.dataset = dataset
        self.classes = classes
        # Returns the model's class index for a sample's label, or `NO_CLASS`.
        self.get_true_label = create_true_label_getter(classes, dataset)
        self._predict = predict
        self._predictions: dict[str, int] = {}  # by content hash
        self._pools: dict[str, _Pool] = {}
        self._accuracy_metrics: dict[int | None, dict[str, Any]] = {}  # by sample size

    def predict_classes(self, samples: Sequence[Sample]) -> list[int]:
        """Return each sample's predicted class. The uncached ones are classified in one call."""
        keys = list(map(self.dataset.get_content_hash, samples))
        uncached = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in self._predictions}
        if uncached:
            self._predictions |= zip(uncached, self._predict(list(uncached.values())).tolist(), strict=True)
        return [self._predictions[key] for key in keys]

    def compute_accuracy(self, count: int | None = ACCURACY_SAMPLE_SIZE) -> dict[str, Any]:
        """Compute the accuracy metrics on `count` test images (None for all) whose label is a class of the model."""
        if count not in self._accuracy_metrics:
            labeled = [sample for sample in self.dataset.split("test") if self.get_true_label(sample) != NO_CLASS]
            samples = shuffle_by_id(labeled)[:count]
            self._accuracy_metrics[count] = compute_accuracy_metrics(
                list(map(self.get_true_label, samples)),
                self.predict_classes(samples),
                total_count=len(labeled),
                groups=[sample.group for sample in samples],
            )
        return self._accuracy_metrics[count]

    def create_target_selector(self, rule: str, pool: str) -> TargetSelector:
        """Create the selector for `rule`, restricted to the classes that have reference images in `pool`."""
        # Only `runner_up` can fall back on another class, so only that rule may reject a class from a sample of it.
        has_examples = partial(self._get_pool(pool).has_examples, exhaustive=rule != "runner_up")
        return TargetSelector(
            rule,
            self.classes,
            get_true_label=self.get_true_label,
            has_examples=has_examples,
            predict_test_split=lambda: self._test_predictions,
        )

    def has_examples(self, label: int, pool: str) -> bool:
        """Return whether a sample of the images of the class `label` in `pool` has a correctly classified one."""
        return self._get_pool(pool).has_examples(label, exhaustive=False)

    def iterate_candidates(self, query: Sample, target: int, *, pool: str, seed: int) -> Iterator[Sample]:
        """Iterate over all images of the class `target` in `pool`, in a random order fixed by `query` and `seed`."""
        samples = self._get_pool(pool).get_samples(target)
        # An image from outside the dataset has no stable id, so its content seeds the draw.
        query_key = query.id if query.split else self.dataset.get_content_hash(query)
        generator = np.random.default_rng(int(compute_hash(seed, query_key), 16))
        return (samples[index] for index in generator.permutation(len(samples)))

    def filter_by_prediction(self, samples: Iterator[Sample], target: int) -> Iterator[Sample]:
        """Yield the samples that the model assigns to `target`, classifying them one at a time."""
        return (sample for sample in samples if self.predict_classes([sample]) == [target])

    def draw(self, query: Sample, target: int, *, count: int, pool: str, seed: int) -> list[Sample]:
        """Draw random images of the target class and drop the misclassified ones, as the papers do.

        If that leaves none, keep drawing until one is classified correctly.

        Args:
            query: The query, which seeds the draw together with `seed`.
            target: The class index.
            count: The number of images to draw before filtering.
            pool: "test", "all" or "mirrored".
            seed: The run's seed.
        """
        return self.draw_many([(query, target)], count=count, pool=pool, seed=seed)[0]

    def draw_many(
        self, requests: Sequence[tuple[Sample, int]], *, count: int, pool: str, seed: int
    ) -> list[list[Sample]]:
        """Apply `draw` to each query and target in `requests`, with the same `count`, `pool` and `seed`."""
        iterators = [self.iterate_candidates(query, target, pool=pool, seed=seed) for query, target in requests]
        draws = [list(islice(candidates, count)) for candidates in iterators]
        self.predict_classes([sample for samples in draws for sample in samples])  # fill the cache in full batches
        return [
            list(compress(samples, np.equal(self.predict_classes(samples), target)))
            or [next(self.filter_by_prediction(candidates, target))]
            for (_, target), samples, candidates in zip(requests, draws, iterators, strict=True)
        ]

    def get_sample(self, name: str) -> Sample:
        """Return the sample with the id `name`, which may be that of a mirrored image."""
        return self._samples_by_id[name] if name in self._samples_by_id else self._mirrored_samples_by_id[name]

    def _get_pool(self, name: str) -> _Pool:
        if name not in self._pools:
            dataset = self.dataset
            splits = (dataset.mirrored if split == "mirrored" else dataset.split(split) for split in POOLS[name])
            self._pools[name] = _Pool([sample for samples in splits for sample in samples], self)
        return self._pools[name]

    @cached_property
    def _test_predictions(self) -> dict[Sample, int]:
        samples = self.dataset.split("test")
        return dict(zip(samples, self.predict_classes(samples), strict=True))

    @cached_property
    def _samples_by_id(self) -> dict[str, Sample]:
        return {sample.id: sample for sample in self.dataset.samples}

    @cached_property
    def _mirrored_samples_by_id(self) -> dict[str, Sample]:
        return {sample.id: sample for sample in self.dataset.mirrored}


class _Pool:
    """The samples that reference images are drawn from, grouped by class."""

    def __init__(self, samples: Sequence[Sample], index: ReferenceIndex) -> None:
        self._index = index
        self._positions = {sample: position for position, sample in enumerate(samples)}
        self._labeled: dict[int, list[Sample]] = defaultdict(list)
        for sample in samples:
            self._labeled[index.get_true_label(sample)].append(sample)
        self._unlabeled = shuffle_by_id(self._labeled.pop(NO_CLASS, []))
        # Memoized results of the methods below.
        self._unlabeled_blocks: dict[int, dict[int, list[Sample]]] = {}
        self._samples_by_class: dict[int, list[Sample]] = {}
        self._has_correct: dict[tuple[int, int | None], bool] = {}

    def has_examples(self, label: int, *, exhaustive: bool) -> bool:
        """Return whether the class has a correctly classified image. Unless `exhaustive`, test only a subset."""
        if label in self._classify_unlabeled_block(0):
            return True
        if self._has_correct_prediction(label, None if exhaustive else RUNNER_UP_SAMPLE_SIZE):
            return True
        return exhaustive and bool(self._search_later_blocks(label))

    def get_samples(self, label: int) -> list[Sample]:
        """Return the samples of a class for which `has_examples` is true, in dataset order."""
        if label not in self._samples_by_class:
            unlabeled = self._classify_unlabeled_block(0).get(label, [])
            if not (unlabeled or self._has_correct_prediction(label, None)):
                unlabeled = self._search_later_blocks(label)
            self._samples_by_class[label] = sorted(self._labeled[label] + unlabeled, key=self._positions.__getitem__)
        return self._samples_by_class[label]

    def _has_correct_prediction(self, label: int, count: int | None) -> bool:
        """Return whether one of `count` labeled images of the class (None for all) is classified correctly."""
        if (label, count) not in self._has_correct:
            # The pool begins with the test images, which `target=confusion` has already classified.
            samples = self._labeled[label]
            if count is not None and len(samples) > count:
                samples = shuffle_by_id(samples)[:count]
            self._has_correct[label, count] = any(self._index.filter_by_prediction(iter(samples), label))
        return self._has_correct[label, count]

    def _classify_unlabeled_block(self, start: int) -> dict[int, list[Sample]]:
        """Group the block of unlabeled samples that begins at index `start` by predicted class."""
        if start not in self._unlabeled_blocks:
            samples = self._unlabeled[start : start + UNLABELED_BLOCK_SIZE]
            samples_by_class = defaultdict(list)
            for sample, prediction in zip(samples, self._index.predict_classes(samples), strict=True):
                samples_by_class[prediction].append(sample)
            self._unlabeled_blocks[start] = dict(samples_by_class)
        return self._unlabeled_blocks[start]

    def _search_later_blocks(self, label: int) -> list[Sample]:
        """Return the samples of a class from the earliest unlabeled block, after the first, that has any."""
        starts = range(UNLABELED_BLOCK_SIZE, len(self._unlabeled), UNLABELED_BLOCK_SIZE)
        return next((block[label] for block in map(self._classify_unlabeled_block, starts) if label in block), [])
