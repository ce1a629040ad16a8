"""Analyze a model's errors: its accuracy, its gap to the training images, its worst slices, and the data's faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cfxlab.audit.accuracy import Predictions
from cfxlab.audit.auditor import Auditor
from cfxlab.audit.dataset_checks.checks import find_dataset_issues
from cfxlab.audit.dataset_checks.issues import DatasetIssue
from cfxlab.audit.findings import Finding
from cfxlab.audit.slices import Slice, find_worst_slices
from cfxlab.core.reference_index import get_top_classes
from cfxlab.data.base import Sample, shuffle_by_id
from cfxlab.data.names import format_class_names
from cfxlab.regions.geometry import resize
from cfxlab.training.prepare import compute_accuracy

TRAINING_SAMPLE_FRACTION = 0.25  # of `limit`: the training images that are classified, and the blanked images
BLANK_INTENSITY = 0.5
MIN_CELL_WEIGHT = 0.01


@dataclass(frozen=True)
class ErrorAnalysis:
    """What the unedited images show about a model and its data.

    Attributes:
        held_out: The predictions on the held-out images.
        training: The predictions on a random sample of the training images.
        blanked: With `dataset.masks`, the predictions on some held-out images with the object blanked, and with all
            else blanked.
        slices: The worst slices of the held-out images.
        dataset_issues: The faults of the data, the blocking ones first.
    """

    held_out: Predictions
    training: Predictions
    blanked: tuple[Predictions, Predictions] | None
    slices: list[Slice]
    dataset_issues: list[DatasetIssue]

    @classmethod
    def run(cls, auditor: Auditor, findings: Sequence[Finding], limit: int) -> ErrorAnalysis:
        """Analyze the model of `auditor` with the cues of `findings`. `limit` bounds the further images classified."""
        dataset = auditor.dataset
        classes = auditor.classifier.classes
        count = max(1, round(TRAINING_SAMPLE_FRACTION * limit))
        training = auditor.classify(shuffle_by_id(dataset.split("train"))[:count])
        measured = auditor.held_out or training
        compute_accuracy(measured.labels, measured.predicted)  # it warns of an accuracy near chance
        issues = find_dataset_issues(
            dataset,
            auditor.images.store.cache,
            auditor.holdout.duplicate_clusters,
            class_names=classes,
            get_true_label=auditor.get_true_label,
            predict_logits=auditor.logits.predict_on_host,
            classified_samples=[*dataset.split("test"), *training.samples],
            embed_samples=(lambda samples: _embed_objects(auditor, samples)) if auditor.images.extractor.aux else None,
        )
        slices = find_worst_slices(
            auditor.held_out, auditor.selection.test_samples, findings, format_class_names(classes)
        )
        return cls(auditor.held_out, training, _classify_blanked(auditor, count), slices, issues)

    def compute_metrics(self) -> dict[str, Any]:
        """Return the accuracies with their intervals. One that has no images is None."""
        subsets = {
            "accuracy": self.held_out,
            "worst_class_recall": next(iter(self.held_out.by_class.values()), None),
            "worst_slice_accuracy": self.slices[0].members if self.slices else self.held_out,
            "training_accuracy": self.training,
            **dict(zip(("accuracy_without_object", "accuracy_object_only"), self.blanked or (), strict=False)),
        }
        metrics: dict[str, Any] = dict.fromkeys(subsets)
        for name, subset in subsets.items():
            if subset:
                metrics |= zip((name, f"{name}_low", f"{name}_high"), subset.accuracy, strict=True)
        return metrics | {"dataset_issues": len(self.dataset_issues)}


def _embed_objects(auditor: Auditor, samples: Sequence[Sample]) -> np.ndarray:
    """Return the mean features [n, d] of each image: of its object, if the masks hold on every audited class."""
    images = auditor.images
    features = images.load_cell_features(samples)
    weights = torch.ones_like(features[..., 0])
    if auditor.has_valid_masks and all(auditor.has_valid_masks.values()):
        weights = resize(images.load_object_masks(samples)[:, 0], features.shape[1:3], "area") + MIN_CELL_WEIGHT
    return ((features * weights[..., None]).sum((1, 2)) / weights.sum((1, 2))[:, None]).cpu().numpy()


def _classify_blanked(auditor: Auditor, count: int) -> tuple[Predictions, Predictions] | None:
    dataset = auditor.dataset
    if not dataset.has_user_masks:
        return None
    masked_samples = [sample for sample in shuffle_by_id(auditor.held_out.samples) if dataset.get_mask_hash(sample)]
    if not (subset := auditor.held_out.restrict_to(masked_samples[:count])):
        return None

    def classify(*, keeps_object: bool) -> Predictions:
        logits = []
        for batch in auditor.images.iterate_batches(subset.samples):
            alpha = 1 - batch.object_masks if keeps_object else batch.object_masks
            logits.append(
                auditor.compute_logits(batch.blend(torch.full_like(batch.pixels, BLANK_INTENSITY), alpha).pixels)
            )
        return Predictions(subset.samples, subset.labels, get_top_classes(torch.cat(logits)))

    return classify(keeps_object=False), classify(keeps_object=True)
