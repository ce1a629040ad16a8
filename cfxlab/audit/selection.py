"""Select the classes to audit, and split each class's images into discovery and test samples."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from cfxlab.audit.holdout import Holdout
from cfxlab.core.reference_index import get_top_classes
from cfxlab.data.base import Dataset, Sample
from cfxlab.data.names import format_class_name
from cfxlab.data.ordering import interleave_classes
from cfxlab.errors import require
from cfxlab.models.labels import NO_CLASS, create_true_label_getter
from cfxlab.utils.cache import compute_hash

MIN_CLASS_SIZE = 12  # distinct images of an audited class
LIMIT_PER_CLASS = 40  # without named classes, one class is audited for each so many images of `limit`
MIN_CLASS_COUNT = 3
MAX_DISCOVERY_COUNT = 48  # images of a class
RESERVE_FRACTION = 0.1  # of a class's test samples are training images, in case no held-out image contains a cue
NEGATIVE_COUNT = 32  # images of other classes, for discovery and again for testing
MAX_SPARE_COUNT = 64

type PredictLogits = Callable[[Sequence[Sample]], Tensor]


@dataclass(frozen=True)
class ClassSplit:
    """The independent samples in which cues are discovered, and those on which they are tested, held-out ones first."""

    discovery_samples: list[Sample]
    test_samples: list[Sample]


@dataclass(frozen=True)
class Selection:
    """The classes and samples of an audit. Classes are the model's indices.

    Attributes:
        positives: The samples of each audited class, the most confused class first.
        negatives: For each audited class, samples of as many other classes as possible.
        labels: The class of each of those samples: its label, or else the model's prediction.
        unaudited_count: The number of other classes that have images.
    """

    positives: dict[int, ClassSplit]
    negatives: dict[int, ClassSplit]
    labels: dict[Sample, int]
    unaudited_count: int

    @property
    def discovery_samples(self) -> list[Sample]:
        """The discovery samples of all classes."""
        splits = chain(self.positives.values(), self.negatives.values())
        return list(dict.fromkeys(sample for split in splits for sample in split.discovery_samples))

    @property
    def test_samples(self) -> list[Sample]:
        """The test samples of all classes."""
        splits = chain(self.positives.values(), self.negatives.values())
        return list(dict.fromkeys(sample for split in splits for sample in split.test_samples))


def select_classes(
    dataset: Dataset,
    holdout: Holdout,
    classes: Sequence[str],
    predict_logits: PredictLogits,
    *,
    requested_classes: Sequence[int],
    excluded_samples: Collection[Sample] = (),
    limit: int,
    seed: int,
) -> Selection:
    """Select the classes to audit and their samples, with at most one sample from each unit of `holdout`.

    Args:
        dataset: The dataset to audit on.
        holdout: Its units and its held-out images.
        classes: The model's class names.
        predict_logits: Returns the model's logits [n, classes] on samples.
        requested_classes: The classes to audit. If empty, the most confused classes that `limit` allows are selected.
        excluded_samples: The images in which existing cues were discovered. Their units are never test samples.
        limit: The approximate number of images to select, and the maximum number to classify.
        seed: The seed of the sample order.
    """
    held_out = set(holdout.samples)
    ordered = sorted(
        interleave_classes(dataset.samples, seed),
        key=lambda sample: (dataset.has_user_masks and not dataset.get_mask_hash(sample), sample not in held_out),
    )
    ordered = holdout.select_independent(ordered)
    get_true_label = create_true_label_getter(classes, dataset)
    has_labels = any(get_true_label(sample) != NO_CLASS for sample in held_out)
    # The held-out images are classified anyway, for the accuracy.
    classified_samples = [sample for sample in ordered if get_true_label(sample) == NO_CLASS or sample in held_out]
    classified_samples = (classified_samples if has_labels else ordered)[:limit]
    logits = dict(zip(classified_samples, predict_logits(classified_samples), strict=True))

    samples_by_class: dict[int, list[Sample]] = defaultdict(list)
    for sample in ordered:
        label = get_true_label(sample)
        if label == NO_CLASS and sample in logits:  # an unlabeled image belongs to its predicted class
            label = int(get_top_classes(logits[sample][None])[0])
        samples_by_class[label].append(sample)
    samples_by_class.pop(NO_CLASS, None)
    _require_enough_images(samples_by_class, requested_classes, classes, len(ordered) < len(dataset.samples))

    confusion = _compute_confusion(samples_by_class, logits)
    eligible_classes = [label for label, samples in samples_by_class.items() if len(samples) >= MIN_CLASS_SIZE]
    ranked = sorted(
        requested_classes or eligible_classes, key=lambda label: (-confusion[label], compute_hash(seed, label))
    )
    audited_classes = ranked if requested_classes else ranked[: max(MIN_CLASS_COUNT, limit // LIMIT_PER_CLASS)]

    class_size = max(MIN_CLASS_SIZE, limit // max(2, len(audited_classes)))
    excluded_units = {holdout.units.get(sample) for sample in excluded_samples}
    splits = {}
    for index, label in enumerate(sorted(samples_by_class, key=lambda label: compute_hash(seed, label))):
        samples = samples_by_class[label]
        excluded = [sample for sample in samples if holdout.units[sample] in excluded_units]
        eligible = [sample for sample in samples if holdout.units[sample] not in excluded_units]
        splits[label] = _split_samples(eligible, excluded, held_out, class_size, rounds_up=bool(index % 2))

    negatives = {}
    for target in audited_classes:
        others = [split for label, split in splits.items() if label != target]
        test_samples = _interleave((split.test_samples for split in others), NEGATIVE_COUNT)
        # The other audited classes are described anyway, and make up for negatives that turn out to contain a cue.
        spares = _interleave(
            (splits[label].test_samples for label in audited_classes if label != target), MAX_SPARE_COUNT
        )
        test_samples = list(dict.fromkeys([*test_samples, *spares]))
        negatives[target] = ClassSplit(
            _interleave((split.discovery_samples for split in others), NEGATIVE_COUNT),
            sorted(test_samples, key=lambda sample: sample not in held_out),
        )
    return Selection(
        {label: splits[label] for label in audited_classes},
        negatives,
        {sample: label for label, samples in samples_by_class.items() for sample in samples},
        len(samples_by_class) - len(audited_classes),
    )


def _require_enough_images(
    samples_by_class: Mapping[int, list[Sample]],
    requested_classes: Sequence[int],
    classes: Sequence[str],
    has_units: bool,
) -> None:
    requirement = f"An audit needs {MIN_CLASS_SIZE} images of a class, to discover cues in some and test them on others"
    hint = "Copies of an image count once, and so does a group. " * has_units
    hint += "Add images or, if they are unlabeled, raise limit."
    sizes = {label: len(samples) for label, samples in samples_by_class.items()}
    for label in requested_classes:
        size = sizes.get(label, 0)
        require(size >= MIN_CLASS_SIZE, f"{requirement}, and {format_class_name(classes[label])} has {size}. {hint}")
    largest_size = max(sizes.values(), default=0)
    require(largest_size >= MIN_CLASS_SIZE, f"{requirement}, and the largest class has {largest_size}. {hint}")
    negative_count = sum(sizes.values()) - largest_size
    require(
        negative_count >= MIN_CLASS_SIZE,
        f"An audit needs at least {MIN_CLASS_SIZE} images of other classes, and there are {negative_count}. {hint}",
    )


def _compute_confusion(samples_by_class: Mapping[int, list[Sample]], logits: Mapping[Sample, Tensor]) -> Counter[int]:
    """Return the mean probability that each class's images lose to other classes, plus what it takes from theirs."""
    confusion: Counter[int] = Counter()
    taken = torch.zeros(())
    for label, samples in samples_by_class.items():
        if rows := [logits[sample] for sample in samples if sample in logits]:
            probabilities = torch.stack(rows).softmax(1).nan_to_num().mean(0)
            probabilities[label] = 0
            confusion[label] = float(probabilities.sum())  # type: ignore[assignment]
            taken = taken + probabilities
    confusion.update(dict(enumerate(taken.flatten().tolist())))
    return confusion


def _split_samples(
    samples: Sequence[Sample], excluded: Sequence[Sample], held_out: Collection[Sample], count: int, *, rounds_up: bool
) -> ClassSplit:
    """Split up to `count` images of a class. Discovery takes `excluded` and the end of `samples`: training images.

    Classes alternate in `rounds_up`, so that those with a single image serve both discovery and testing.
    """
    count = min(count, len(samples) + len(excluded))
    discovery_count = min((count + rounds_up) // 2, MAX_DISCOVERY_COUNT)
    boundary = len(samples) - max(0, discovery_count - len(excluded))
    test_count = min(boundary, count - discovery_count)
    training_samples = [sample for sample in samples[test_count:boundary] if sample not in held_out]
    reserve = training_samples[: round(RESERVE_FRACTION * test_count)]
    return ClassSplit(
        [*excluded[:discovery_count], *samples[boundary:]], [*samples[: test_count - len(reserve)], *reserve]
    )


def _interleave(groups: Iterable[Sequence[Sample]], count: int) -> list[Sample]:
    return list(islice(filter(None, chain.from_iterable(zip_longest(*groups))), count))
