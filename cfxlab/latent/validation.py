"""Check that a dataset suits the latent method. On one that doesn't, the images and the metrics would mislead."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cfxlab.errors import require

ROUNDING_TOLERANCE = 1e-9
HINT = (
    "Transplants need no training and work from a few images: use +experiment=folder, or cfxlab.Transplant in Python. "
    "check=false skips this check."
)


@dataclass(frozen=True)
class BalancedAccuracy:
    """The mean of the per-class recalls, and its chance level."""

    accuracy: float
    chance: float

    @classmethod
    def from_predictions(cls, true_labels: Sequence[int], predictions: Sequence[int]) -> BalancedAccuracy:
        """Compute the balanced accuracy of `predictions` over the classes in `true_labels`."""
        expected = np.array(true_labels)
        actual = np.array(predictions)
        recalls = [(actual[expected == label] == label).mean() for label in np.unique(expected)]
        return cls(float(np.mean(recalls)), 1 / max(2, len(recalls)))

    @property
    def threshold(self) -> float:
        """The minimum acceptable accuracy, halfway between chance and 1."""
        return (1 + self.chance) / 2

    @property
    def is_sufficient(self) -> bool:
        """Whether the accuracy reaches `threshold`."""
        return self.accuracy >= self.threshold - ROUNDING_TOLERANCE

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.0%} of test photos, "
            f"where chance gives {self.chance:.0%} and {self.threshold:.0%} is needed"
        )


def require_enough_images(count: int, min_count: int) -> None:
    """Raise `UserError` if the dataset has fewer than `min_count` training images."""
    require(
        count >= min_count,
        f"These images don't suit PCG: its generator needs at least {min_count} training images (min_photos), and the "
        f"dataset has only {count}. With fewer, its output is blurred. {HINT}",
    )


def require_accurate_judge(accuracy: BalancedAccuracy) -> None:
    """Raise `UserError` if the judge is too close to chance to evaluate counterfactuals."""
    require(
        accuracy.is_sufficient,
        f"These images don't suit PCG: the robust network that judges its results is right on {accuracy}. More images "
        f"of each class, cropped to the object, may help. {HINT}",
    )


def require_preserved_classes(agreement: BalancedAccuracy) -> None:
    """Raise `UserError` if the generator's reconstructions lose the features that the model relies on."""
    require(
        agreement.is_sufficient,
        f"These images don't suit PCG: the generator's reconstruction keeps the model's class for {agreement}. More "
        f"images, or a larger generator.size or generator.steps, may help. {HINT}",
    )


def get_withheld_metrics(network: str, accuracy: BalancedAccuracy, metrics: Sequence[str]) -> dict[str, str]:
    """Map each of `metrics` to the reason to withhold it, if the `accuracy` of their `network` is insufficient."""
    if accuracy.is_sufficient:
        return {}
    return dict.fromkeys(metrics, f"the {network} is too weak: it is right on {accuracy}")
