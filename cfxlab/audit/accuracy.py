"""A model's predictions on labeled images, and the accuracy and the recalls that follow from them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from cfxlab.audit.significance import Effect
from cfxlab.core.metrics import compute_wilson_interval
from cfxlab.data.base import Sample
from cfxlab.models.labels import NO_CLASS


@dataclass(frozen=True, eq=False)
class Predictions:
    """Labeled samples, with their true and predicted classes [n] as the model's indices."""

    samples: Sequence[Sample]
    labels: np.ndarray
    predicted: np.ndarray

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[Sample],
        get_true_label: Callable[[Sample], int],
        predict_classes: Callable[[Sequence[Sample]], np.ndarray],
    ) -> Predictions:
        """Classify those of `samples` that are labeled with one of the model's classes."""
        labeled = [sample for sample in samples if get_true_label(sample) != NO_CLASS]
        labels = np.array(list(map(get_true_label, labeled)), int)
        return cls(labeled, labels, predict_classes(labeled) if labeled else labels)

    def __len__(self) -> int:
        return len(self.samples)

    def select(self, mask: np.ndarray) -> Predictions:
        """Return the predictions for which `mask` [n] is true."""
        return Predictions(list(compress(self.samples, mask)), self.labels[mask], self.predicted[mask])

    def restrict_to(self, samples: Collection[Sample]) -> Predictions:
        """Return the predictions on `samples`."""
        return self.select(np.fromiter(map(set(samples).__contains__, self.samples), bool))

    @property
    def is_correct(self) -> np.ndarray:
        """[n] whether each prediction is the true class."""
        return self.labels == self.predicted

    @property
    def groups(self) -> list[str | None]:
        """The group of each sample."""
        return [sample.group for sample in self.samples]

    @property
    def errors(self) -> Predictions:
        """The wrong predictions."""
        return self.select(~self.is_correct)

    @cached_property
    def accuracy(self) -> Effect:
        """The fraction of correct predictions, with a Wilson interval in which a group is one unit."""
        interval = compute_wilson_interval(np.c_[self.is_correct, np.ones(len(self))], self.groups)
        return Effect(float(self.is_correct.mean()), *interval)

    @cached_property
    def by_class(self) -> dict[int, Predictions]:
        """The predictions on each class, by ascending recall. Among equals, the class with more images comes first."""
        indices_by_label = defaultdict(list)
        for index, label in enumerate(self.labels.tolist()):
            indices_by_label[label].append(index)
        subsets = {
            label: Predictions(
                [self.samples[index] for index in indices], self.labels[indices], self.predicted[indices]
            )
            for label, indices in indices_by_label.items()
        }
        return dict(sorted(subsets.items(), key=lambda item: (item[1].is_correct.mean(), -len(item[1]), item[0])))

    def count_confusions(self) -> Counter[tuple[int, int]]:
        """Return the number of images for each pair of a true and a predicted class."""
        return Counter(zip(self.labels.tolist(), self.predicted.tolist(), strict=True))


def format_fraction(estimate: Effect) -> str:
    """Format a fraction and its interval in percent."""
    return f"{estimate.value:.0%} ({100 * estimate.low:.0f} to {100 * estimate.high:.0f})"
