"""The input and the result of a dataset check."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from cfxlab.data.base import Dataset, Sample

type IssueKind = Literal["duplicates", "group_leak", "source_confound", "label_error"]

MAX_EXAMPLE_COUNT = 12  # images of an issue in the report
MAX_LISTED_NAMES = 3  # in a sentence


@dataclass(frozen=True, kw_only=True)
class CheckInputs:
    """What every check reads."""

    dataset: Dataset
    clusters: Sequence[Sequence[Sample]]  # the copies of each image that has any
    class_names: Sequence[str]  # formatted for display
    labels: Mapping[Sample, int]  # the true class index of each sample that has one
    predictions: Mapping[Sample, int]  # the predicted class index of each sample that was classified

    def create_example(self, sample: Sample, heading: str = "") -> tuple[Sample, str]:
        """Return `sample` with a caption of `heading`, its id, its label and, if it was classified, its prediction."""
        lines = [heading, sample.id] if heading else [sample.id]
        for title, classes in (("Label", self.labels), ("Prediction", self.predictions)):
            if sample in classes:
                lines.append(f"{title}: {self.class_names[classes[sample]]}")
        return sample, "\n".join(lines)

    def format_classes(self, labels: Iterable[int], conjunction: str = "and") -> str:
        """Format the class indices `labels` as in "cat, dog and 3 other classes"."""
        names = [self.class_names[label] for label in labels]
        if len(names) > MAX_LISTED_NAMES + 1:
            names[MAX_LISTED_NAMES:] = [f"{len(names) - MAX_LISTED_NAMES:,} other classes"]
        return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else names[0]

    def remove_copies(self, samples: Iterable[Sample], get_key: Callable[[Sample], object]) -> list[Sample]:
        """Return `samples` without those that copy an earlier one with the same `get_key(sample)`."""
        originals = {sample: cluster[0] for cluster in self.clusters for sample in cluster}
        kept: dict[object, Sample] = {}
        for sample in samples:
            kept.setdefault((originals.get(sample, sample), get_key(sample)), sample)
        return list(kept.values())


@dataclass(frozen=True, kw_only=True)
class DatasetIssue:
    """One fault of the data.

    Attributes:
        kind: The type of fault.
        sentence: What was found, with its counts.
        images: The ids of all affected images.
        advice: What to do about it.
        is_blocking: Whether the fault invalidates the test accuracy, so that the data can't support the model.
        examples: The images to display, each with its caption.
    """

    kind: IssueKind
    sentence: str
    images: list[str] = field(repr=False)
    advice: str
    is_blocking: bool = False
    examples: Sequence[tuple[Sample, str]] = field(default=(), repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `dataset_issues` in findings.json."""
        return {name: value for name, value in vars(self).items() if name != "examples"}


def format_count(count: int, total: int, noun: str) -> str:
    """Format a count as in "3 of 1,200 test images (0.2%)"."""
    return f"{count:,} of {total:,} {noun} ({format_fraction(count, total)})"


def format_fraction(count: int, total: int) -> str:
    """Format `count / total` as a percentage that reads 0% or 100% only if it is exactly that."""
    fraction = count / total
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "under 0.1%" if fraction < 0.5 else "over 99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.01 or 0.99 < fraction < 1 else f"{fraction:.0%}"
