"""Find a file format, size or color mode that predicts the label, as when classes come from different sources."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import betaln, entr
from scipy.stats import hypergeom

from cfxlab.audit.dataset_checks.issues import MAX_EXAMPLE_COUNT, CheckInputs, DatasetIssue, format_count
from cfxlab.data.base import Sample
from cfxlab.data.images.io import FileProperties
from cfxlab.data.ordering import interleave_classes
from cfxlab.data.summaries import ImageSummaries
from cfxlab.models.labels import NO_CLASS

SIGNIFICANCE_LEVEL = 0.01  # the family-wise error rate over all conditions and sets of classes
# A condition is material if its rates in some classes and in the others differ by this much,
MIN_RATE_DIFFERENCE = 0.6
# or if it names one value that is this common in those classes, and this many times rarer in the others.
MIN_RATE = 0.25
MIN_RATE_RATIO = 10
MIN_BLOCKING_DIFFERENCE = 0.9
MIN_BLOCKING_CLASS_FRACTION = 0.1  # of the classes, on each side of the condition
MAX_VALUE_COUNT = 32  # the most common values of a property are tested
SIZE_THRESHOLD_COUNT = 64
MAX_GRAY_CHROMA = 1  # of 255, between the channels of a thumbnail
MODE_PHRASES = {
    "1": "are black and white",
    "L": "are grayscale",
    "P": "have a palette",
    "LA": "are grayscale with an alpha channel",
    "RGBA": "have an alpha channel",
    "I;16": "are 16-bit grayscale",
}


@dataclass(frozen=True)
class _Condition:
    """A statement about one file property, and whether it holds for each sample."""

    subject: str  # "format", "size" or "mode"
    phrase: str  # completes "The images ..."
    holds: np.ndarray
    is_single_value: bool = False


@dataclass(frozen=True)
class _Confound:
    """A condition that is far more common in `labels` than in the other classes."""

    condition: _Condition
    labels: tuple[int, ...]
    rate_difference: float

    @property
    def priority(self) -> tuple[float, int]:
        """The sort key that prefers a larger difference, and then a statement about fewer classes."""
        return round(self.rate_difference, 2), -len(self.labels)


def find_source_confounds(inputs: CheckInputs, summaries: ImageSummaries) -> list[DatasetIssue]:
    """Report each set of classes that a file property separates from the others.

    Args:
        inputs: The dataset and its labels.
        summaries: Those of all the dataset's samples.
    """
    samples = inputs.dataset.samples
    labels = np.array([inputs.labels.get(sample, NO_CLASS) for sample in samples])
    classes = np.unique(labels[labels != NO_CLASS])
    if len(classes) < 2:
        return []
    indices = _select_independent_indices(inputs)
    conditions = list(_create_conditions(summaries))
    condition_counts = Counter(condition.subject for condition in conditions)
    strongest: dict[str, _Confound] = {}  # by subject; of equally strong ones, the first has the simplest phrase
    for condition in conditions:
        level = SIGNIFICANCE_LEVEL / (len(condition_counts) * condition_counts[condition.subject])
        if confound := _test_condition(condition, labels, indices, level):
            best = strongest.setdefault(condition.subject, confound)
            if confound.priority > best.priority:
                strongest[condition.subject] = confound
    # A set of classes and its complement are one division of the classes.
    by_division = defaultdict(list)
    for confound in sorted(strongest.values(), key=lambda confound: confound.priority, reverse=True):
        is_inside = np.isin(classes, confound.labels)
        by_division[(is_inside == is_inside[0]).tobytes()].append(confound)
    return [_create_issue(inputs, confounds, labels, summaries) for confounds in by_division.values()]


def _select_independent_indices(inputs: CheckInputs) -> np.ndarray:
    """Return the indices of labeled samples among which no two of a class are copies or share a group."""
    units: dict[object, Sample] = {}
    for sample in inputs.remove_copies(inputs.labels, inputs.labels.get):
        units.setdefault(sample if sample.group is None else (sample.group, inputs.labels[sample]), sample)
    selected = set(units.values())
    return np.flatnonzero([sample in selected for sample in inputs.dataset.samples])


def _create_conditions(summaries: ImageSummaries) -> Iterator[_Condition]:
    """Yield the conditions to test, the simplest of each subject first."""
    properties = summaries.properties
    phrases = {
        "format": [f"are {item.format} files" if item.format else "are raw pixels" for item in properties],
        "size": [f"are {item.width} × {item.height} pixels" for item in properties],
        "mode": [MODE_PHRASES.get(item.mode, f"are stored as {item.mode or 'pixels'}") for item in properties],
    }
    negations = []
    for subject, column in phrases.items():
        values = np.array(column)
        for phrase, _ in Counter(column).most_common(MAX_VALUE_COUNT):
            holds = values == phrase
            yield _Condition(subject, phrase, holds, is_single_value=True)
            negation = phrase.replace("are", "are not", 1) if phrase.startswith("are") else f"do not {phrase}"
            negations.append(_Condition(subject, negation, ~holds))

    red, green, blue = np.moveaxis(summaries.thumbnails, 3, 0)
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    is_gray = chroma.max((1, 2)) <= MAX_GRAY_CHROMA
    yield _Condition("mode", "have no color", is_gray, is_single_value=True)
    yield _Condition("mode", "are in color", ~is_gray)

    # The longer side, unlike the area, doesn't depend on the aspect ratio, which the object's shape may decide.
    sides = np.array([max(item.width, item.height) for item in properties])
    for side in np.unique(np.quantile(sides, np.linspace(0, 1, SIZE_THRESHOLD_COUNT), method="lower")):
        yield _Condition("size", f"have a longer side of at most {side} pixels", sides <= side)
        yield _Condition("size", f"have a longer side of over {side} pixels", sides > side)
    yield from negations


def _test_condition(condition: _Condition, labels: np.ndarray, indices: np.ndarray, level: float) -> _Confound | None:
    """Return the classes in which `condition` is materially and significantly more common, if there are any.

    The classes are sorted by the condition's rate, and cut where the evidence is strongest. Fisher's exact test of
    that 2 × 2 table is corrected for every subset of the classes that could have been chosen.

    Args:
        condition: The condition.
        labels: The class index of every sample.
        indices: The samples to count.
        level: The significance level.
    """
    sizes = np.bincount(labels[indices])
    counts = np.bincount(labels[indices], condition.holds[indices])
    classes = np.flatnonzero(sizes)
    classes = classes[np.argsort(-counts[classes] / sizes[classes], kind="stable")]
    inside_sizes = sizes[classes].cumsum()[:-1]
    inside_counts = counts[classes].cumsum()[:-1]
    outside_sizes = sizes.sum() - inside_sizes
    rates = inside_counts / inside_sizes
    outside_rates = (counts.sum() - inside_counts) / outside_sizes
    is_material = rates - outside_rates >= MIN_RATE_DIFFERENCE
    if condition.is_single_value:
        is_material |= rates >= np.maximum(MIN_RATE, MIN_RATE_RATIO * outside_rates)
    if not is_material.any():
        return None
    # The logarithm of the number of subsets of each size, times the number of sizes.
    cuts = np.arange(1, len(classes))
    corrections = np.log((len(classes) - 1) / (len(classes) + 1)) - betaln(cuts + 1, len(classes) - cuts + 1)
    costs = corrections + inside_sizes * _compute_entropy(rates) + outside_sizes * _compute_entropy(outside_rates)
    cut = int(np.where(is_material, costs, np.inf).argmin())
    log_p_value = hypergeom.logsf(inside_counts[cut] - 1, sizes.sum(), counts.sum(), inside_sizes[cut])
    if log_p_value + corrections[cut] >= np.log(level):
        return None
    return _Confound(condition, tuple(sorted(classes[: cut + 1].tolist())), rates[cut] - outside_rates[cut])


def _compute_entropy(rates: np.ndarray) -> np.ndarray:
    return entr(rates) + entr(1 - rates)


def _create_issue(
    inputs: CheckInputs, confounds: Sequence[_Confound], labels: np.ndarray, summaries: ImageSummaries
) -> DatasetIssue:
    """Create the issue of `confounds`, which divide the classes in the same way. The strongest comes first."""
    samples = inputs.dataset.samples
    sentences = ["The way that an image is stored predicts its label."]
    for confound in confounds:
        is_inside = np.isin(labels, confound.labels)
        inside = confound.condition.holds[is_inside]
        outside = confound.condition.holds[~is_inside & (labels != NO_CLASS)]
        sentences.append(
            f"In {inputs.format_classes(confound.labels)}, {format_count(inside.sum(), len(inside), 'images')} "
            f"{confound.condition.phrase}, against {format_count(outside.sum(), len(outside), 'others')}."
        )

    strongest = confounds[0]
    is_inside = np.isin(labels, strongest.labels)
    affected = list(compress(samples, is_inside & strongest.condition.holds))
    others = list(compress(samples, ~is_inside & ~strongest.condition.holds & (labels != NO_CLASS)))
    properties = dict(zip(samples, summaries.properties, strict=True))
    class_fraction = len(strongest.labels) / len(set(inputs.labels.values()))
    return DatasetIssue(
        kind="source_confound",
        sentence=" ".join(sentences),
        images=[sample.id for sample in affected],
        advice=(
            "If the classes come from different sources, the model may recognize the source instead of the class, and "
            "converting the files does not prevent that. Test it on images of every class from one source."
        ),
        is_blocking=bool(
            strongest.rate_difference >= MIN_BLOCKING_DIFFERENCE
            and min(class_fraction, 1 - class_fraction) >= MIN_BLOCKING_CLASS_FRACTION
        ),
        examples=[
            inputs.create_example(sample, _format_properties(properties[sample]))
            for side in (affected, others)
            for sample in interleave_classes(side, 0)[: MAX_EXAMPLE_COUNT // 3]
        ],
    )


def _format_properties(properties: FileProperties) -> str:
    return ", ".join(filter(None, [properties.format, f"{properties.width} × {properties.height}", properties.mode]))
