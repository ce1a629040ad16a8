"""Select the target class of each query."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cfxlab.data.base import Sample
from cfxlab.data.names import format_class_name
from cfxlab.errors import UserError, format_suggestion, require
from cfxlab.models.labels import NO_CLASS, find_matching_classes

TARGET_RULES = ("confusion", "runner_up")


@dataclass
class Request:
    """A query, with its predicted class and its target class, both as indices of the model's classes."""

    sample: Sample
    source: int = NO_CLASS
    target: int = NO_CLASS
    skip: str = ""  # the reason to skip the query, if any


def resolve_class_name(target: str | int, classes: Sequence[str], key: str = "target") -> list[int]:
    """Return the indices of the classes that a setting names, or an empty list if it is one of `TARGET_RULES`.

    Args:
        target: The setting's value.
        classes: The model's class names.
        key: The setting's key. Only `target` accepts a rule.

    Raises:
        UserError: If the name is unknown or ambiguous.
    """
    name = str(target)
    rules = TARGET_RULES if key == "target" else ()
    if name in rules:
        return []
    indices = find_matching_classes(name, classes)
    matches = sorted({classes[index] for index in indices})
    require(len(matches) < 2, f"{key}={name} may mean {' or '.join(map(repr, matches))}. Give the whole name.")
    if not indices:
        suggestion = format_suggestion(name, [*rules, *map(format_class_name, classes)])
        raise UserError(f"The model has no class {name!r}.{suggestion}")
    return indices


class TargetSelector:
    """Selects each query's target class by a rule.

    Args:
        rule: `confusion` (the papers' rule) selects the class that the query's class is most often mistaken for.
            `runner_up` selects the true class of a misclassified query, and otherwise the model's second choice.
            Any other value is the name of a class.
        classes: The model's class names.
        get_true_label: Returns a sample's true class index.
        has_examples: Returns whether a class has reference images. Only such a class can be a target.
        predict_test_split: Returns the predicted class of each test image. It is called only for `confusion`.
    """

    def __init__(
        self,
        rule: str | int,
        classes: Sequence[str],
        *,
        get_true_label: Callable[[Sample], int],
        has_examples: Callable[[int], bool],
        predict_test_split: Callable[[], Mapping[Sample, int]],
    ) -> None:
        self.rule = str(rule)
        self.get_true_label = get_true_label
        self.has_examples = has_examples
        self.fixed_target = next(filter(has_examples, resolve_class_name(self.rule, classes)), None)
        require(
            self.rule in TARGET_RULES or self.fixed_target is not None,
            f"The model assigns no image of the dataset to target={self.rule!r}, so there is no example of it.",
        )
        self.confused_classes = self._find_confused_classes(predict_test_split()) if self.rule == "confusion" else {}

    def create_request(self, sample: Sample, source: int, logits: Callable[[], np.ndarray]) -> Request:
        """Create the request for a query.

        Args:
            sample: The query.
            source: Its predicted class.
            logits: Returns its logits [classes]. It is called only to find a runner-up.
        """
        true_label = self.get_true_label(sample)
        if source == NO_CLASS:
            return Request(sample, skip="the model gave NaN")
        if self.rule == "confusion":
            if true_label == NO_CLASS:
                return Request(sample, source, skip="its class is unknown to the model")
            if source != true_label:
                return Request(sample, source, skip="misclassified")
            if source not in self.confused_classes:
                return Request(sample, source, skip="its class is never mistaken for another")
            return Request(sample, source, self.confused_classes[source])
        if self.fixed_target == source:
            return Request(sample, source, skip="already in the target class")
        if self.fixed_target is not None:
            return Request(sample, source, self.fixed_target)
        if true_label not in (source, NO_CLASS) and self.has_examples(true_label):
            return Request(sample, source, true_label)
        for candidate in np.argsort(-logits(), kind="stable").tolist():
            if candidate != source and self.has_examples(candidate):
                return Request(sample, source, candidate)
        return Request(sample, source, skip="no other class has examples")

    def _find_confused_classes(self, predictions: Mapping[Sample, int]) -> dict[int, int]:
        """Map each true class to its most frequent wrong prediction. Ties go to the lower index."""
        confusions: dict[int, Counter[int]] = defaultdict(Counter)
        for sample, prediction in predictions.items():
            true_label = self.get_true_label(sample)
            if prediction not in (true_label, NO_CLASS) and self.has_examples(prediction):
                confusions[true_label][prediction] += 1
        return {label: max(sorted(counts), key=counts.__getitem__) for label, counts in confusions.items()}
