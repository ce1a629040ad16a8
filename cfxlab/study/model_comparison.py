"""Compare the models of two runs by their `predictions.csv`: accuracy, recall, and the images fixed and broken."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, zip_longest

import numpy as np

from cfxlab.core.metrics import ACCURACY, compute_paired_difference
from cfxlab.data.names import format_class_name
from cfxlab.report.card import Picture
from cfxlab.report.metrics import format_difference, format_signed, format_value
from cfxlab.report.page import Section
from cfxlab.report.predictions import PREDICTIONS_FILE, Prediction, read_predictions
from cfxlab.runs.storage.loader import Run

MAX_SHOWN_IMAGES = 12  # of the fixed ones, and of the broken ones
MAX_SHOWN_CLASSES = 20
IMAGE_COLUMNS = ("run", "image", "change", "label", "prediction_before", "prediction")


class ModelComparison:
    """The test images that two runs both classified, paired by id and content.

    Args:
        baseline_name: The display name of `baseline`.
        baseline: The first run.
        name: The display name of `run`.
        run: The run that is compared with it.
    """

    def __init__(self, baseline_name: str, baseline: Run, name: str, run: Run) -> None:
        self.baseline_name = baseline_name
        self.name = name
        self.runs = {baseline_name: baseline, name: run}
        self.predictions = {run_name: _read_counted_predictions(run) for run_name, run in self.runs.items()}
        first, second = self.predictions.values()
        self.pairs = {
            image: (row, second[image])
            for image, row in first.items()
            if image in second and second[image].content == row.content
        }
        self.fixed = [image for image, (old, new) in self.pairs.items() if new.is_correct and not old.is_correct]
        self.broken = [image for image, (old, new) in self.pairs.items() if old.is_correct and not new.is_correct]

    @cached_property
    def accuracy_cells(self) -> list[str]:
        """The two accuracies, their difference and its interval. It is empty if the runs do not both have one.

        Without pairs, they are the accuracies in `metrics.json`, and there is no interval.
        """
        if self.pairs:
            return self._format_accuracies(list(self.pairs))
        before, after = (run.metrics.get(ACCURACY.name) for run in self.runs.values())
        if before is None or after is None:
            return []
        return [
            format_value(before, ACCURACY),
            format_value(after, ACCURACY),
            format_signed(after - before, ACCURACY),
            "",
        ]

    def build_accuracy_rows(self) -> list[list[object]]:
        """Return the accuracy's row for the table of differences, or no row if there is no accuracy."""
        label = "Accuracy on the test images" if self.pairs else "Accuracy, unpaired"
        return (
            [[self.name, label, len(self.pairs) or "", *self.accuracy_cells, "higher"]] if self.accuracy_cells else []
        )

    def describe(self) -> list[str]:
        """Return the sentences on the change in accuracy, and on what limits it."""
        if not self.pairs:
            return [self._describe_missing_pairs()]
        before, after, difference, interval = self.accuracy_cells
        sentences = [
            f"On {len(self.pairs):,} test images, the accuracy is {before} in {self.baseline_name} and {after} in "
            f"{self.name}: {difference} (95% interval {interval}), with {len(self.fixed):,} fixed and "
            f"{len(self.broken):,} broken."
        ]
        for name, run in self.runs.items():
            if run.declaration.per_query and run.metrics.get("accuracy_note"):
                sentences.append(
                    f"{name} classified only a sample of its test images. For all of them, repeat its command with "
                    f"accuracy_images=all hydra.run.dir={run.directory.path}."
                )
            elif unpaired_count := len(self.predictions[name]) - len(self.pairs):
                sentences.append(f"{unpaired_count:,} more images of {name} have no counterpart, and are left out.")
        if relabeled_count := sum(old.label != new.label for old, new in self.pairs.values()):
            sentences.append(f"{relabeled_count:,} images have another label, or label name, in {self.name}.")
        return sentences

    def build_sections(self) -> list[Section]:
        """Build the sections on each class's recall and on the images fixed and broken, if any image changed."""
        if not (self.fixed or self.broken):
            return []
        return [
            self._build_recall_section(),
            self._build_image_section("Fixed", self.fixed),
            self._build_image_section("Broken", self.broken),
        ]

    def build_image_rows(self) -> list[list[str]]:
        """Return a row of `IMAGE_COLUMNS` for every image that was fixed or broken."""
        return [
            [self.name, image, change, old.label, old.prediction, new.prediction]
            for change, images in (("fixed", self.fixed), ("broken", self.broken))
            for image in images
            for old, new in [self.pairs[image]]
        ]

    def _describe_missing_pairs(self) -> str:
        if names := [name for name, rows in self.predictions.items() if not rows]:
            cause = f"There is no {PREDICTIONS_FILE} with labeled test images in {' or '.join(names)}"
            hint = "Run the experiment again, on labeled images, for the paired accuracy."
        else:
            cause = f"{self.baseline_name} and {self.name} have no test image in common"
            hint = "Give them the same dataset for the paired accuracy."
        effect = "each accuracy is as its own run measured it" if self.accuracy_cells else "no accuracy is compared"
        return f"{cause}, so {effect}. {hint}"

    def _format_accuracies(self, images: Sequence[str]) -> list[str]:
        """Format both runs' accuracies on `images`, their paired difference, and its interval."""
        pairs = [self.pairs[image] for image in images]
        # [images, 2 runs, numerator and denominator]
        measures = np.array([[(row.is_correct, 1) for row in pair] for pair in pairs], float)
        groups = [old.group or new.group for old, new in pairs]
        difference = compute_paired_difference(measures[:, 0], measures[:, 1], groups)
        assert difference is not None
        accuracies = [format_value(accuracy, ACCURACY) for accuracy in measures[..., 0].mean(0).tolist()]
        return [*accuracies, *format_difference(difference, ACCURACY)]

    def _group_by_label(self, images: Sequence[str]) -> dict[str, list[str]]:
        images_by_label = defaultdict(list)
        for image in images:
            images_by_label[self.pairs[image][0].label].append(image)
        return images_by_label

    def _build_recall_section(self) -> Section:
        images_by_label = self._group_by_label(list(self.pairs))
        gains = dict.fromkeys(self.fixed, 1) | dict.fromkeys(self.broken, -1)
        changes = {
            label: sum(gains.get(image, 0) for image in images) / len(images)
            for label, images in images_by_label.items()
        }
        labels = sorted(changes, key=lambda label: -abs(changes[label]))[:MAX_SHOWN_CLASSES]
        rows = [
            [format_class_name(label), len(images_by_label[label]), *self._format_accuracies(images_by_label[label])]
            for label in sorted(labels, key=changes.__getitem__)
        ]
        text = f"The {len(labels)} of {len(changes):,} classes that changed most." if len(labels) < len(changes) else ""
        header = ["Class", "Images", self.baseline_name, "This run", "Difference", "95% interval"]
        return Section(f"Recall by class in {self.name}", text, header, rows)

    def _build_image_section(self, change: str, images: Sequence[str]) -> Section:
        """Build the section that shows some of `images`, taken from each class in turn. `change` starts its title."""
        interleaved = chain.from_iterable(zip_longest(*self._group_by_label(images).values()))
        figures = []
        rows = []
        for image in list(filter(None, interleaved))[:MAX_SHOWN_IMAGES]:
            old, new = self.pairs[image]
            label, before, after = (
                format_class_name(name or "–") for name in (old.label, old.prediction, new.prediction)
            )
            if pixels := next(filter(None, (run.load_image(image) for run in self.runs.values())), None):
                caption = (
                    f"{image}\nLabel: {label}\nPrediction in {self.baseline_name}: {before}\n"
                    f"Prediction in {self.name}: {after}"
                )
                figures.append(Picture.create_preview(caption, pixels))
            else:
                rows.append([image, label, before, after])
        shown_count = len(figures) + len(rows)
        text = f"{shown_count} of {len(images):,} are shown." if shown_count < len(images) else ""
        header = ["Image", "Label", *(f"Prediction in {name}" for name in self.runs)]
        return Section(f"{change} in {self.name}", text if images else "None.", header, rows, figures)


def _read_counted_predictions(run: Run) -> dict[str, Prediction]:
    """Read the rows that the accuracy of `run` counts. Releases up to 0.4 and unfinished runs have none."""
    path = run.directory.path / PREDICTIONS_FILE
    rows = read_predictions(path) if path.is_file() else {}
    return {image: row for image, row in rows.items() if row.is_counted and row.is_correct is not None}
