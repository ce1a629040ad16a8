"""Score a candidate repair on edited validation images. It needs no group labels and no test images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cfxlab.audit.cues.base import create_rng
from cfxlab.core.metrics import Z_95
from cfxlab.core.reference_index import get_top_classes
from cfxlab.data.ordering import interleave_classes
from cfxlab.repair.counterbalancing import PairFactory, interleave_pairs
from cfxlab.repair.training_set import TrainingSet

MAX_PAIR_COUNT = 192  # summed over the cues
MIN_PAIRS_PER_CUE = 24
MIN_SIDE_COUNT = 4  # images of a cue's class, or of the other classes, for their accuracy to count


@dataclass(frozen=True)
class ValidationResult:
    """One model's results on the validation images.

    Attributes:
        accuracy: On the unedited images.
        agreement: The fraction of them on which it predicts what the original model does.
        edited_accuracy: On the edited images.
        worst_accuracy: The lowest accuracy among a cue's class and the other classes, each with and without the cue.
        effect: The largest difference that a cue makes to either of those two accuracies.
        effect_low: The largest lower bound of such a difference, from its 95% interval.
    """

    accuracy: float
    agreement: float
    edited_accuracy: float
    worst_accuracy: float
    effect: float
    effect_low: float

    @property
    def score(self) -> float:
        """The criterion by which candidates are compared. The mean accuracy steadies the noisy worst one."""
        return (self.edited_accuracy + self.worst_accuracy) / 2


class Validator:
    """Holds one fixed set of edits of the validation images.

    Args:
        pairs: Edits the images.
        training_set: Provides the images and their labels.
        seed: The seed of the edits.
    """

    def __init__(self, pairs: PairFactory, training_set: TrainingSet, seed: int) -> None:
        self.pairs = pairs
        self.seed = seed
        self.samples = interleave_classes(training_set.validation_samples, seed)
        self.labels = training_set.labels
        self._pair_count = max(MIN_PAIRS_PER_CUE, MAX_PAIR_COUNT // len(pairs.cues))
        self._original_predictions: np.ndarray | None = None

    @torch.no_grad()
    def map_images(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the concatenated outputs of `function` on the unedited images, and then on each cue's pairs."""
        return torch.cat(list(map(function, self._iterate_images())))

    def evaluate(self, logits: Tensor) -> ValidationResult:
        """Summarize the `logits` that `map_images` gives. The first call must be for the original model."""
        predictions, edited_predictions = np.split(get_top_classes(logits), [len(self.samples)])
        if self._original_predictions is None:
            self._original_predictions = predictions
        labels = np.array([self.labels[sample] for sample in self.samples])
        pair_labels = labels[: self._pair_count]
        is_correct = edited_predictions.reshape(len(self.pairs.cues), -1, 2) == pair_labels[:, None]
        subsets = [
            rows[side].astype(float)
            for cue, rows in zip(self.pairs.cues, is_correct, strict=True)
            for side in (pair_labels == cue.target, pair_labels != cue.target)
            if side.sum() >= min(MIN_SIDE_COUNT, len(side) / 2)
        ]
        accuracies = np.array([subset.mean(0) for subset in subsets])
        effects = np.ptp(accuracies, axis=1)
        errors = np.array([np.diff(subset).std() / np.sqrt(len(subset)) for subset in subsets])
        return ValidationResult(
            accuracy=float((predictions == labels).mean()),
            agreement=float((predictions == self._original_predictions).mean()),
            edited_accuracy=float(is_correct.mean()),
            worst_accuracy=float(accuracies.min()),
            effect=float(effects.max()),
            effect_low=float((effects - Z_95 * errors).max()),
        )

    def _iterate_images(self) -> Iterator[Tensor]:
        images = self.pairs.images
        yield from (batch.pixels for batch in images.iterate_batches(self.samples))
        for cue in self.pairs.cues:
            rng = create_rng("validation", self.seed)
            for batch in images.iterate_batches(self.samples[: self._pair_count]):
                yield interleave_pairs(self.pairs.create_pairs(batch, rng, cue))
