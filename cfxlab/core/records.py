"""The stored result of one query.

A query is an image to explain. A method edits it so that the classifier's prediction changes from the source class to
the target class. If that succeeds, the query has flipped.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, ClassVar, Self

from cfxlab.core.metrics import FLIP_RATE, Measures, MetricCatalog, summarize_measures
from cfxlab.errors import require
from cfxlab.utils.cache import compute_hash

FLIPPED_REASON = "the model predicts the target"
NOT_FLIPPED_REASON = "the model does not predict the target"
MODEL_FILE = "model.safetensors"  # the output of `task=train`

ReadFile = Callable[[str], bytes]  # maps a path that a record names to that file's content


class Status(StrEnum):
    """The outcome of a query."""

    FLIPPED = "flipped"
    FAILED = "failed"  # attempted, and not flipped
    SKIPPED = "skipped"  # not attempted


@dataclass(kw_only=True)
class Record:
    """A line of `explanations.jsonl`. A method's subclass adds fields, which must have defaults and be plain JSON."""

    query: str  # the sample's id
    status: Status = Status.SKIPPED
    reason: str = ""  # a human-readable reason for the status
    label: str | None = None  # the query's class in the dataset
    source: str | None = None  # the model's predicted class for the query
    target: str | None = None  # the class that the counterfactual should reach
    measures: Measures | None = None  # each metric's numerator and denominator, or None if there is no explanation
    is_correct: bool | None = None  # whether `source` is the true class, or None if the model has no such class
    group: str | None = None  # the sample's group, whose queries are not independent

    always_stored: ClassVar[tuple[str, ...]] = ("label", "source", "target")  # other fields are omitted when None

    def require_finite(self) -> None:
        """Raise `UserError` if a measure is NaN or infinite, which JSON can't represent."""
        for name, pair in (self.measures or {}).items():
            is_finite = all(math.isfinite(value) for value in pair)
            require(is_finite, f"The metric {name} gave {pair} for {self.query}. Return (0, 0) where it has no value.")

    @property
    def all_measures(self) -> Measures:
        """The measures, including the flip rate's. It is empty for a skipped query."""
        flip = {FLIP_RATE.name: (float(self.status is Status.FLIPPED), 1.0)}
        return {} if self.status is Status.SKIPPED else flip | (self.measures or {})

    def to_json(self) -> dict[str, Any]:
        """Convert the record to its stored form."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)} | {"status": self.status.value}
        return {name: value for name, value in values.items() if value is not None or name in self.always_stored}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Create a record from the output of `to_json`, ignoring unknown fields."""
        values = {entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored}
        values["status"] = Status(stored["status"])
        return cls(**values)


@dataclass
class Result[RecordT: Record]:
    """A record, and the contents of the files that it names, by path relative to the run directory."""

    record: RecordT
    files: dict[str, bytes] = field(default_factory=dict)


def summarize_records(records: Collection[Record], catalog: MetricCatalog) -> dict[str, float | None]:
    """Compute each metric of `catalog` that `records` measured, with an interval that accounts for their groups."""
    measures = (record.all_measures for record in records)
    return summarize_measures(measures, catalog, [record.group for record in records])


def round_box(box: Sequence[float]) -> list[int]:
    """Round `box` (left, top, right, bottom) to integers, with a width and height of at least one pixel."""
    left, top, right, bottom = map(round, box)
    return [min(left, max(right, 1) - 1), min(top, max(bottom, 1) - 1), max(right, 1), max(bottom, 1)]


def file_name(folder: str, query: str, suffix: str) -> str:
    """Return a relative path for a query's file, which is safe whatever characters the id contains.

    Args:
        folder: A subdirectory of the run directory.
        query: The query's id.
        suffix: The end of the name, such as ".png".
    """
    return f"{folder}/{compute_hash(query)[:16]}{suffix}"
