"""Select the labeled images that a repair trains and validates on, and check the model against their labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from cfxlab.audit.accuracy import Predictions
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.holdout import Holdout
from cfxlab.data.base import Dataset, Sample, shuffle_by_id
from cfxlab.data.names import format_class_names
from cfxlab.errors import require
from cfxlab.models.labels import NO_CLASS, create_true_label_getter

MAX_DESCRIBED_COUNT = 1000  # training images whose features or masks are needed, summed over their classes
MIN_DESCRIBED_CLASS_SIZE = 20
VALIDATION_FRACTION = 0.2
MAX_VALIDATION_COUNT = 128
MIN_CHECKED_COUNT = 4  # images of a class, for it to take part in the check of the class order
MIN_PERMUTED_RECALL = 0.6  # of some classes, under another order of their outputs
MAX_UNPERMUTED_RECALL = 0.25


@dataclass(frozen=True)
class TrainingSet:
    """Images of the training split, in two parts that share no copy and no group.

    Attributes:
        labels: The model's index of each image's class.
        absent_classes: The model's classes that have no image to train on.
    """

    train_samples: list[Sample]
    validation_samples: list[Sample]
    labels: Mapping[Sample, int]
    absent_classes: list[int]

    @classmethod
    def select(cls, dataset: Dataset, classes: Sequence[str], holdout: Holdout, cues: Sequence[Cue]) -> TrainingSet:
        """Select the images of the model's `classes`. The choice is the same for every seed, so features are shared.

        A class is cut to a fixed size if `cues` need its images described, which costs more than training on them.
        """
        get_true_label = create_true_label_getter(classes, dataset)
        samples_by_class = defaultdict(list)
        for sample in shuffle_by_id(dataset.split("train")):
            samples_by_class[get_true_label(sample)].append(sample)
        samples_by_class.pop(NO_CLASS, None)
        require(
            len(samples_by_class) > 1,
            f"A repair needs labeled training images of at least two of the model's classes, but found "
            f"{len(samples_by_class)}. Add images to the training split, or lower dataset.test_share.",
        )
        described = set(samples_by_class) if any(cue.is_scenery for cue in cues) else {cue.target for cue in cues}
        max_size = max(MIN_DESCRIBED_CLASS_SIZE, MAX_DESCRIBED_COUNT // len(described))
        labels: dict[Sample, int] = {}
        validation_samples = []
        for label, samples in samples_by_class.items():
            samples = samples[: max_size if label in described else None]
            labels |= dict.fromkeys(samples, label)
            independent = holdout.select_independent(samples)
            count = min(int(VALIDATION_FRACTION * len(independent)), -(-MAX_VALIDATION_COUNT // len(samples_by_class)))
            validation_samples += independent[:count]
        validation_units = {holdout.units[sample] for sample in validation_samples}
        train_samples = [sample for sample in labels if holdout.units[sample] not in validation_units]
        require(
            validation_samples, "A repair needs 5 distinct training images of some class, to validate on one of them."
        )
        present_classes = {labels[sample] for sample in train_samples}
        absent_classes = [label for label in range(len(classes)) if label not in present_classes]
        return cls(train_samples, validation_samples, labels, absent_classes)


def require_matching_classes(predictions: Predictions, classes: Sequence[str]) -> None:
    """Raise a `UserError` if another order of the model's outputs explains its `predictions` far better.

    Training would rewire the outputs to the labels' order, and break the code that uses the model.
    """
    sizes = Counter(predictions.labels.tolist())
    labels = [label for label, size in sizes.items() if size >= MIN_CHECKED_COUNT]
    outputs = sorted({*labels, *predictions.predicted.tolist()} - {NO_CLASS})
    counts = predictions.count_confusions()
    matrix = np.array([[counts[label, output] for output in outputs] for label in labels]).reshape(
        len(labels), len(outputs)
    )
    moved = [
        (labels[row], outputs[column])
        for row, column in zip(*linear_sum_assignment(matrix, maximize=True), strict=True)
        if counts[labels[row], outputs[column]] >= MIN_PERMUTED_RECALL * sizes[labels[row]]
        and counts[labels[row], labels[row]] <= MAX_UNPERMUTED_RECALL * sizes[labels[row]]
    ]
    # One such class may be a real weakness of the model. A wrong order moves at least two.
    names = format_class_names(classes)
    examples = ", ".join(f"{names[label]} as {names[output]}" for label, output in moved[:3])
    require(
        len(moved) < max(2, len(labels) // 10),
        f"The model disagrees with the labels: it predicts {examples}. A repair would rewire its outputs. Give the "
        "class names in the model's own order in model.classes.",
    )
