"""Select a run's queries, and evaluate the classifier of a per-query method on the test split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cfxlab.core.method import QueryMethod
from cfxlab.core.metrics import ACCURACY
from cfxlab.core.reference_index import ACCURACY_SAMPLE_SIZE, predict_classes
from cfxlab.core.runtime import Runtime
from cfxlab.data.base import Sample, shuffle_by_id
from cfxlab.data.ordering import interleave_classes
from cfxlab.errors import require
from cfxlab.models.labels import NO_CLASS
from cfxlab.report.predictions import serialize_predictions
from cfxlab.runs.config.schema import RunSettings

MAX_AUTO_TEST_IMAGES = 1000  # `accuracy_images=auto` classifies a test split of up to this size in full
SAMPLED_ACCURACY_KEYS = ("accuracy_low", "accuracy_high", "accuracy_note")


def select_queries(runtime: Runtime, options: RunSettings, seed: int) -> list[Sample]:
    """Return the sample of `image=`, or else the test samples in a seeded order, sliced by `offset` and `limit`."""
    dataset = runtime.dataset
    if options.image is not None:
        return [dataset.create_query_sample(options.image)]
    samples = runtime.reuse("order", [seed], lambda: interleave_classes(dataset.split("test"), seed))
    queries = samples[options.offset :][: options.limit]
    require(queries, f"There is no query: the test split has {len(samples)} images, and offset={options.offset}.")
    require(
        options.queries != "errors" or any(sample.label is not None or sample.labels is not None for sample in samples),
        "queries=errors needs labels, and no test image has one. Put each class's images in a subdirectory, or give a "
        "label file as dataset.root.",
    )
    return queries


class SplitEvaluator:
    """Classifies the test images whose label is a class of the model.

    Args:
        method: The method, with its networks loaded.
        options: The run's settings.

    Raises:
        UserError: If `queries=errors`, and there is no such image.
    """

    def __init__(self, method: QueryMethod[Any, Any], options: RunSettings) -> None:
        self.method = method
        self.options = options
        self.get_true_label = method.get_true_label
        self.samples = [sample for sample in method.dataset.split("test") if self.get_true_label(sample) != NO_CLASS]
        require(
            self.samples or options.queries != "errors",
            "queries=errors needs labels that are classes of the model, and no test image has one. Name the model's "
            "classes with model.classes, or fit its last layer with model.fit=true.",
        )

    def select_errors(self) -> list[Sample]:
        """Return the misclassified samples in a seeded order, sliced by `offset` and `limit`."""
        rows = zip(self.samples, self._predict_classes(), strict=True)
        errors = [sample for sample, prediction in rows if prediction != self.get_true_label(sample)]
        offset = self.options.offset
        require(
            not errors or offset < len(errors),
            f"There is no query: the model misclassifies {len(errors)} test images, and offset={offset}.",
        )
        return interleave_classes(errors, self.method.settings.seed)[offset:][: self.options.limit]

    def describe_errors(self) -> str:
        """Return a sentence with the number of misclassified test images."""
        total = len(self.samples)
        if error_count := total - self._count_correct():
            return f"The model misclassifies {error_count:,} of the {total:,} labeled test images."
        return f"The model classifies all {total:,} labeled test images correctly, so there are no errors to explain."

    def evaluate(self, metrics: Mapping[str, Any]) -> tuple[dict[str, Any], bytes | None]:
        """Classify all labeled test images if that is requested or cheap, and otherwise a sample.

        Args:
            metrics: The method's run metrics, whose accuracy has a note if it was measured on a sample.

        Returns:
            `metrics`, with the accuracy of the whole test split if that was classified, and the content of
            `predictions.csv`, or None if there is no labeled test image.
        """
        if not self.samples:
            return dict(metrics), None
        options = self.options
        is_sampled = "accuracy_note" in metrics
        is_complete = (
            options.accuracy_images == "all"
            or options.queries == "errors"
            or (options.image is None and len(self.samples) <= MAX_AUTO_TEST_IMAGES)
            or (metrics.get(ACCURACY.name) is not None and not is_sampled)  # the method has classified them all
        )
        if is_complete and is_sampled:
            metrics = {name: value for name, value in metrics.items() if name not in SAMPLED_ACCURACY_KEYS}
            metrics |= {ACCURACY.name: self._count_correct() / len(self.samples)}

        def serialize() -> bytes:
            return self._serialize(self.samples if is_complete else shuffle_by_id(self.samples)[:ACCURACY_SAMPLE_SIZE])

        return dict(metrics), self.method.runtime.reuse("predictions", [self.method.classifier, is_complete], serialize)

    def _predict_classes(self) -> np.ndarray:
        method = self.method
        return method.runtime.reuse(
            "test_classes", [method.classifier], lambda: predict_classes(method.predictor, self.samples)
        )

    def _count_correct(self) -> int:
        return int((self._predict_classes() == list(map(self.get_true_label, self.samples))).sum())

    def _serialize(self, samples: Sequence[Sample]) -> bytes:
        method = self.method
        true_labels = list(map(self.get_true_label, samples))
        logits = method.predictor.predict_on_host(samples).numpy()
        return serialize_predictions(method.dataset, samples, method.classifier.classes, true_labels, logits)
