"""The input and the output of a method that analyzes a whole dataset, such as an audit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfxlab.core.records import Record
from cfxlab.data.base import Sample

if TYPE_CHECKING:
    from cfxlab.report.page import Section


@dataclass(kw_only=True)
class Scope:
    """The run's options, which are passed to `check` and `examine`."""

    limit: int | None = None  # the approximate number of images to use
    photo: Sample | None = None  # the sample that `image=` names
    pictures: int | None = None  # the number of results to render, or None for all
    folder: Path = Path()  # the run directory, to which `Conclusion.files` are written
    inputs: Sequence[str] = ()  # command-line overrides that select this run's model and data


@dataclass(kw_only=True)
class Conclusion:
    """Report sections, metrics, records and files returned by `examine`."""

    lead: str  # the summary on the report's first line
    sections: Sequence[Section] = ()  # the report's sections after the summary
    printed: Sequence[Section] = ()  # the sections to print on the terminal
    metrics: dict[str, Any] = field(default_factory=dict)
    records: Sequence[Record] = ()  # the lines of explanations.jsonl
    files: Iterable[tuple[str, bytes]] = ()  # paths relative to the run directory, with contents; may be a generator
    # W&B tables by name, each as a header and rows. A cell may be a PIL image.
    tables: dict[str, tuple[Sequence[str], Sequence[Sequence[Any]]]] = field(default_factory=dict)
