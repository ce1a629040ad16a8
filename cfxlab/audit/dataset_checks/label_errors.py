"""Find likely label errors, and tell them from the model's ordinary mistakes.

An ordinary mistake lies near the decision boundary. A mislabeled image scores like any other image of its real class.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.stats import binom, norm

from cfxlab.audit.dataset_checks.issues import MAX_EXAMPLE_COUNT, CheckInputs, DatasetIssue, format_count
from cfxlab.data.base import Sample, shuffle_by_id

MIN_REFERENCE_COUNT = 5  # correctly classified images of the predicted class
PRIOR_IMAGE_COUNT = 30  # the weight of all classes' spread in that of one class
MIN_EXCESS_RATIO = 2  # of a test's count to its expectation, so that most of the count is not ordinary mistakes
CHANCE_FRACTION = 0.2  # of the mistakes of a model at chance that can reach the quantile 0.8
MIN_EVIDENCE_COUNT = 3
SIGNIFICANCE_LEVEL = 0.01
MIN_BLOCKING_FRACTION = 0.1  # of the test images
# The second opinion of another network:
MAX_EMBEDDED_SUSPECT_COUNT = 24
MAX_EMBEDDED_CLASS_COUNT = 8
EMBEDDED_REFERENCE_COUNT = 12  # per class
MIN_TYPICAL_QUANTILE = 0.15

type EmbeddingFunction = Callable[[Sequence[Sample]], np.ndarray]  # returns one vector per sample


@dataclass(frozen=True)
class _Mistake:
    """A misclassified image.

    Attributes:
        sample: The image.
        deviation: How far its logit margin lies below the median of its labeled class, in standard deviations.
        quantile: That of its margin of the prediction over the label, among the predicted class's correct images.
    """

    sample: Sample
    deviation: float
    quantile: float


class _Criterion(NamedTuple):
    """Lower bounds on the statistics of a mistake."""

    deviation: float
    quantile: float

    def is_met_by(self, mistake: _Mistake) -> bool:
        """Return whether `mistake` reaches both bounds."""
        return mistake.deviation >= self.deviation and mistake.quantile >= self.quantile


# Each test's criterion, with a bound on the fraction of ordinary mistakes that meet it, from real data without planted
# errors. The first suits a weak model, and the second an accurate one.
TESTS = ((_Criterion(2, 0.8), 0.015), (_Criterion(4, 0.25), 0.02))
LISTING_CRITERION = _Criterion(3, 0.1)  # once a test is significant, these images are listed too


def find_conflicting_labels(inputs: CheckInputs) -> list[DatasetIssue]:
    """Report the images whose copies have different labels."""
    conflicts = []
    for cluster in inputs.clusters:
        labeled = [sample for sample in cluster if sample in inputs.labels]
        if len({inputs.labels[sample] for sample in labeled}) > 1:
            conflicts.append(labeled)
    if not conflicts:
        return []
    subject = "One image appears" if len(conflicts) == 1 else f"{len(conflicts):,} images appear"
    issue = DatasetIssue(
        kind="label_error",
        sentence=f"{subject} more than once, with different labels.",
        images=[sample.id for cluster in conflicts for sample in cluster],
        advice="Keep the copy with the right label, or remove an image that shows several classes.",
        examples=[
            inputs.create_example(sample, f"Pair {rank}")
            for rank, cluster in enumerate(conflicts[: MAX_EXAMPLE_COUNT // 2], 1)
            for sample in list({inputs.labels[sample]: sample for sample in cluster}.values())[:2]
        ],
    )
    return [issue]


def find_label_errors(
    inputs: CheckInputs, samples: Sequence[Sample], logits: np.ndarray, embed_samples: EmbeddingFunction | None
) -> list[DatasetIssue]:
    """Report the images that score like typical images of another class, if ordinary mistakes can't explain them.

    Args:
        inputs: The labels and predictions.
        samples: The labeled samples that were classified.
        logits: Their finite logits [n, classes].
        embed_samples: Features from another network, which overrule the model if it is confidently wrong, or None.
    """
    distinct = set(inputs.remove_copies(samples, inputs.labels.get))
    mistakes = []
    for split in ("test", "train"):  # a model has other margins on the images that it was trained on
        is_selected = [sample.split == split and sample in distinct for sample in samples]
        if any(is_selected):
            mistakes += _score_mistakes(inputs, list(compress(samples, is_selected)), logits[is_selected])
    mistakes.sort(key=lambda mistake: -mistake.deviation)
    evidence = _select_evidence(mistakes, _compute_relative_error(inputs, distinct))
    if not evidence or (embed_samples and _is_overruled(inputs, evidence, embed_samples)):
        return []

    suspects = [
        mistake.sample for mistake in mistakes if mistake.sample in evidence or LISTING_CRITERION.is_met_by(mistake)
    ]
    test_counts = [sum(sample.split == "test" for sample in selection) for selection in (suspects, distinct)]
    issue = DatasetIssue(
        kind="label_error",
        sentence=(
            f"{format_count(len(suspects), len(distinct), 'checked images')} may be mislabeled: the model scores each "
            "like a typical image of another class, which its ordinary mistakes seldom are."
        ),
        images=[sample.id for sample in suspects],
        advice="Check their labels. If the labels are right, the model is confidently wrong on these images.",
        # Without a second opinion, a model that follows a shortcut would have its mistakes blamed on the data.
        is_blocking=embed_samples is not None and test_counts[0] > MIN_BLOCKING_FRACTION * test_counts[1],
        examples=[inputs.create_example(sample) for sample in suspects[:MAX_EXAMPLE_COUNT]],
    )
    return [issue]


def _select_evidence(mistakes: Sequence[_Mistake], relative_error: float) -> set[Sample]:
    """Return the samples that meet the criterion of a significant binomial test.

    Args:
        mistakes: All scored mistakes.
        relative_error: The model's error rate over that of chance. Near chance, mistakes score like correct images.
    """
    mistake_count = _count_units([mistake.sample for mistake in mistakes])
    evidence = set()
    for criterion, ordinary_fraction in TESTS:
        samples = [mistake.sample for mistake in mistakes if criterion.is_met_by(mistake)]
        count = _count_units(samples)
        fraction = max(ordinary_fraction, CHANCE_FRACTION * min(1, relative_error) ** 2)
        is_material = count >= max(MIN_EVIDENCE_COUNT, MIN_EXCESS_RATIO * fraction * mistake_count)
        if is_material and binom.sf(count - 1, mistake_count, fraction) < SIGNIFICANCE_LEVEL:
            evidence.update(samples)
    return evidence


def _compute_relative_error(inputs: CheckInputs, samples: Collection[Sample]) -> float:
    """Return the number of errors on `samples` over that of shuffled predictions, which is 1 minus Cohen's kappa."""
    label_counts = Counter(inputs.labels[sample] for sample in samples)
    chance_errors = sum(1 - label_counts[inputs.predictions[sample]] / len(samples) for sample in samples)
    errors = sum(inputs.labels[sample] != inputs.predictions[sample] for sample in samples)
    return errors / chance_errors if chance_errors else 1


def _score_mistakes(inputs: CheckInputs, samples: Sequence[Sample], logits: np.ndarray) -> list[_Mistake]:
    """Score each misclassified one of `samples` whose predicted class has enough correctly classified images."""
    labels = np.array([inputs.labels[sample] for sample in samples])
    predictions = logits.argmax(1)
    deviations = _compute_deviations(logits, labels)
    references = {label: np.flatnonzero((labels == label) & (predictions == label)) for label in np.unique(predictions)}
    mistakes = []
    for index in np.flatnonzero(predictions != labels):
        prediction = predictions[index]
        if len(rows := references[prediction]) >= MIN_REFERENCE_COUNT:
            margins = logits[rows, prediction] - logits[rows, labels[index]]
            quantile = np.mean(margins < logits[index, prediction] - logits[index, labels[index]])
            mistakes.append(_Mistake(samples[int(index)], float(deviations[index]), float(quantile)))
    return mistakes


def _compute_deviations(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return how far each label's logit margin lies below its class's median, in robust standard deviations.

    The result is 0 if the margins don't vary, as when a model outputs only 0 and 1.
    """
    is_label = labels[:, None] == np.arange(logits.shape[1])
    margins = logits[is_label] - logits.max(1, where=~is_label, initial=-np.inf)
    class_rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    deficits = np.empty(len(labels))
    for rows in class_rows:
        deficits[rows] = np.median(margins[rows]) - margins[rows]

    def estimate_variance(values: np.ndarray) -> float:  # from the lower half, since margins are skewed
        return float(np.quantile(values, 0.75) / norm.ppf(0.75)) ** 2

    pooled_variance = estimate_variance(deficits)
    deviations = np.zeros(len(labels))
    for rows in class_rows:
        variances = (estimate_variance(deficits[rows]), pooled_variance)
        if variance := np.average(variances, weights=(len(rows), PRIOR_IMAGE_COUNT)):
            deviations[rows] = deficits[rows] / np.sqrt(variance)
    return deviations


def _count_units(samples: Sequence[Sample]) -> int:
    """Return the number of groups and ungrouped samples. A group's images tend to be misclassified together."""
    return len({sample if sample.group is None else sample.group for sample in samples})


def _is_overruled(inputs: CheckInputs, suspects: Collection[Sample], embed_samples: EmbeddingFunction) -> bool:
    """Return whether most `suspects` are atypical of their predicted class in another network's features.

    A model that follows a shortcut is confidently wrong on the images that contradict it, but these still resemble
    their labeled class. The score is the position on the line between the two classes' mean features.
    """
    selected: list[Sample] = []
    classes: set[int] = set()
    for sample in shuffle_by_id(suspects):
        extended = classes | {inputs.labels[sample], inputs.predictions[sample]}
        if len(extended) <= MAX_EMBEDDED_CLASS_COUNT and len(selected) < MAX_EMBEDDED_SUSPECT_COUNT:
            selected.append(sample)
            classes = extended
    correct = shuffle_by_id(
        sample
        for sample, prediction in inputs.predictions.items()
        if prediction in classes and inputs.labels.get(sample) == prediction
    )
    references = {
        label: [sample for sample in correct if inputs.labels[sample] == label][:EMBEDDED_REFERENCE_COUNT]
        for label in classes
    }
    embedded = [*selected, *(sample for samples in references.values() for sample in samples)]
    vectors = dict(zip(embedded, np.asarray(embed_samples(embedded), np.float64), strict=True))

    atypical_count = 0
    for sample in selected:
        if not (labeled := references[inputs.labels[sample]]):
            continue
        labeled_mean = np.mean([vectors[reference] for reference in labeled], 0)
        # The suspect joins the predicted class, and each member is scored without itself, so that all are alike.
        members = np.stack([vectors[member] for member in (sample, *references[inputs.predictions[sample]])])
        other_means = (members.sum(0) - members) / (len(members) - 1)
        scores = np.square(members - labeled_mean).sum(1) - np.square(members - other_means).sum(1)
        atypical_count += np.mean(scores[1:] <= scores[0]) < MIN_TYPICAL_QUANTILE
    return bool(2 * atypical_count > len(selected))
