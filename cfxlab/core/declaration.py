"""The static specification of a method.

Importing a declaration must not import torch, so that an invalid command fails fast.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from cfxlab.core.metrics import ACCURACY, FLIP_RATE, Metric, MetricCatalog
from cfxlab.core.records import ReadFile, Record
from cfxlab.core.settings import MethodSettings

if TYPE_CHECKING:
    from PIL import Image

    from cfxlab.data.images.preprocess import Preprocess
    from cfxlab.report.artifacts import ArtifactWriter
    from cfxlab.report.page import Section


class StoredImages(Protocol):
    """The images and files of a finished run, which are available without its model."""

    @property
    def preprocess(self) -> Preprocess | None:
        """The classifier's resize and crop, if the run recorded them."""

    def load_image(self, name: str, /) -> Image.Image | None:
        """Load the image with the id `name`. Return None if the run's images are missing or have changed."""

    def read_file(self, name: str, /) -> bytes:
        """Return the content of a file that a record names."""


@dataclass
class ComparedRun:
    """One trial of a small sweep, as input to `Declaration.compare`."""

    name: str  # the values of the swept settings
    swept_keys: Sequence[str]
    records: Mapping[str, Record]  # by query id
    read_file: ReadFile  # returns the content of a file that a record names


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A method's settings, record type and metrics, and its sections of a sweep's report."""

    title: str  # the method's display name
    settings: type[MethodSettings] = MethodSettings
    record: type[Record] = Record
    metrics: Sequence[Metric] = ()
    per_query: bool = True  # True for a `QueryMethod`, and False for a `DatasetMethod`
    # The files that `examine` writes. A directory that holds other files with these names is rejected at the start.
    files: Sequence[str] = ()
    tables: Sequence[str] = ()  # the W&B tables that `examine` logs, for the dashboard
    # Pairs of competing metrics. A sweep uses the first pair for which it has values.
    trade_offs: Sequence[tuple[Metric, Metric]] = ()
    # The metric that counts a search's steps. A sweep's report divides its seconds by that count.
    steps: Metric | None = None
    # For the dashboard: the settings that are usually swept, and the metrics to compare solvers by.
    swept: Sequence[str] = ()
    compared: Sequence[Metric] = ()
    # Keys that affect only speed or memory, so that a run may resume with other values.
    incidental: Sequence[str] = ()
    # The dataclass with the keys and defaults of each `_target_` that the method's YAML files name.
    schemas: Mapping[str, type] = field(default_factory=dict)
    presets: Sequence[type] = ()  # dataclasses of defaults that its experiments share with its Python class
    # The dotted path of a function from a record and `StoredImages` to a card, for `load_run` and `cfxlab analyse`.
    draw_stored: str | None = None
    # Builds the report sections that compare the trials of a small sweep.
    compare: Callable[[Sequence[ComparedRun], ArtifactWriter], list[Section]] | None = None

    def create_catalog(self, *extra_metrics: Metric) -> MetricCatalog:
        """Create the catalog of the metrics that every run has, this method's metrics, and `extra_metrics`."""
        catalog = MetricCatalog([FLIP_RATE, *self.metrics, *extra_metrics])
        catalog.setdefault(ACCURACY.name, ACCURACY)
        return catalog
