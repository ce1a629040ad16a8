"""What unedited held-out images show about a cue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cfxlab.audit.cues.base import Cue
from cfxlab.data.base import Sample


class Count(NamedTuple):
    """The number of images that are predicted as a cue's class, out of a total."""

    predicted: int
    total: int

    @property
    def rate(self) -> float | None:
        """Their ratio, or None if the total is 0."""
        return self.predicted / self.total if self.total else None


@dataclass(frozen=True)
class Evidence:
    """How often the model predicts a cue's class, on images in which the cue is and is not detected."""

    recall_with_cue: Count  # on images of the cue's class
    recall_without_cue: Count
    false_positives_with_cue: Count  # on images of other classes
    false_positives_without_cue: Count

    @classmethod
    def from_predictions(
        cls, target: int, has_cue: np.ndarray, labels: np.ndarray, predictions: np.ndarray
    ) -> Evidence:
        """Count the `predictions` [n] of the class `target`, by the true `labels` [n] and by `has_cue` [n]."""
        subsets = (side & presence for side in (labels == target, labels != target) for presence in (has_cue, ~has_cue))
        return cls(*(Count(int((predictions[subset] == target).sum()), int(subset.sum())) for subset in subsets))

    def to_json(self) -> dict[str, dict[str, float | None]]:
        """Return each count as a rate and a number of images."""
        return {name: {"rate": count.rate, "photos": count.total} for name, count in vars(self).items()}

    def describe(self, class_name: str) -> str:
        """Return the counts as sentences about the class `class_name`, without those of no image."""

        def format_counts(with_cue: Count, without_cue: Count) -> str:
            counts = {"have": with_cue, "lack": without_cue}
            return ", and ".join(
                f"{count.predicted} of {count.total} that {verb} the cue"
                for verb, count in counts.items()
                if count.total
            )

        sentences = []
        if recalls := format_counts(self.recall_with_cue, self.recall_without_cue):
            sentences.append(f"Of the unedited test images of {class_name}, the model recognizes {recalls}.")
        if mistakes := format_counts(self.false_positives_with_cue, self.false_positives_without_cue):
            sentences.append(f"Of other classes' test images, it predicts {class_name} for {mistakes}.")
        return " ".join(sentences)


def compute_prevalence(has_cue: Mapping[Sample, bool], labels: Mapping[Sample, int], cue: Cue) -> dict[int, float]:
    """Return the fraction of each class's images that contain `cue`, its own class first."""
    detections: dict[int, list[bool]] = {cue.target: []}
    for sample, is_present in has_cue.items():
        detections.setdefault(labels[sample], []).append(is_present)
    return {label: float(np.mean(values)) for label, values in detections.items() if values}
