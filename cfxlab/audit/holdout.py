"""Determine which images are independent of each other, and which the model has not been trained on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.duplicates import find_duplicate_clusters
from cfxlab.models.classifier import PreparedClassifier
from cfxlab.utils.cache import Cache

UNKNOWN_SPLIT_CAVEAT = "cfxlab drew these images at random, so the model may have been trained on them."
LEAKED_SPLIT_CAVEAT = "Every test image has a copy or its group in the training split, so this is not held out."


@dataclass(frozen=True)
class Holdout:
    """The test images that count as evidence.

    Attributes:
        duplicate_clusters: The sets of copies in the dataset.
        units: The representative of each sample's unit: its copies and its group, which are not independent of it.
        samples: The test split without repeated copies, and without the units that have training images.
        caveat: A sentence that says why they may not be held out. It is empty if they are.
    """

    duplicate_clusters: list[list[Sample]]
    units: Mapping[Sample, Sample]
    samples: list[Sample]
    caveat: str

    @classmethod
    def from_dataset(cls, dataset: Dataset, classifier: PreparedClassifier, cache: Cache) -> Holdout:
        """Find the copies in `dataset` through `cache`, and select the images to test `classifier` on."""
        clusters = find_duplicate_clusters(dataset, dataset.samples, cache)
        groups = defaultdict(list)
        for sample in dataset.samples:
            groups[sample.group or sample].append(sample)
        partition = DisjointSet(dataset.samples)
        for first, *others in (*clusters, *groups.values()):
            for other in others:
                partition.merge(first, other)
        units = {sample: partition[sample] for sample in dataset.samples}

        repeats = {sample for cluster in clusters for sample in [item for item in cluster if item.split == "test"][1:]}
        distinct = [sample for sample in dataset.split("test") if sample not in repeats]
        training_units = {units[sample] for sample in dataset.split("train")}
        if not (samples := [sample for sample in distinct if units[sample] not in training_units]):
            return cls(clusters, units, distinct, LEAKED_SPLIT_CAVEAT)
        is_trained_here = classifier.fit_provenance or classifier.training_metrics
        return cls(clusters, units, samples, "" if dataset.is_split_given or is_trained_here else UNKNOWN_SPLIT_CAVEAT)

    @property
    def is_leaked(self) -> bool:
        """Whether there are test images, but none that is independent of the training images."""
        return bool(self.samples) and self.caveat == LEAKED_SPLIT_CAVEAT

    def select_independent(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the first of `samples` from each unit. An image from outside the dataset is a unit by itself."""
        first_by_unit: dict[Sample, Sample] = {}
        for sample in samples:
            first_by_unit.setdefault(self.units.get(sample, sample), sample)
        return list(first_by_unit.values())
