"""Opens a stored run from Python, without loading a network or importing any code that the run names."""

import copy
import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import MetricCatalog
from cfxlab.core.records import Record, Status, summarize_records
from cfxlab.data.base import Dataset, Sample
from cfxlab.data.names import format_class_name
from cfxlab.data.prepare import prepare_dataset
from cfxlab.errors import UserError, format_suggestion, require
from cfxlab.explanation import Explanation
from cfxlab.report.card import Card, Picture
from cfxlab.runs.config.catalog import get_declaration, import_object, load_method_nodes
from cfxlab.runs.config.schema import SHARED_SCHEMAS, get_arguments
from cfxlab.runs.storage.run_directory import INFO_FILE, METRICS_FILE, STUDY_FILE, RunDirectory
from cfxlab.utils.cache import Cache
from cfxlab.utils.console import log_message

if TYPE_CHECKING:
    import pandas as pd

    from cfxlab.data.images.preprocess import Preprocess

DATASET_MARKERS = ("images.txt", "MNIST/raw/t10k-labels-idx1-ubyte")  # of the datasets whose ids are not paths


def load_run(folder: str | Path, *, photos: str | Path | None = None) -> Run:
    """Open a run or a sweep's trial, finished or not.

    Args:
        folder: The run's directory.
        photos: The new location of the run's `dataset.root`, or of the images that its label file lists, if they have
            moved. An explanation's card needs them for its figures.
    """
    return Run(RunDirectory(Path(folder).expanduser().absolute()), photos)


class Run(Mapping[str, Explanation]):
    """A run's results. `run[query]` returns an explanation by the query's id or index.

    Attributes:
        metrics: The content of `metrics.json`. For an unfinished run, the counts and means of its finished queries.
        config: The run's settings, with secrets masked.
        records: Each query's `Record`, by id.
        catalogue: The description of each metric.
    """

    def __init__(self, folder: RunDirectory, photos: str | Path | None = None) -> None:
        info = folder.read_info()
        if info is None:
            is_sweep = (folder.path / STUDY_FILE).exists()
            hint = " It holds a sweep, so pass one of its numbered subdirectories." if is_sweep else ""
            raise UserError(f"{folder.path} is not a run's directory: it has no {INFO_FILE}.{hint}")
        self.directory = folder
        self.info = info
        self.config = info.config
        self._root_override = None if photos is None else Path(photos).expanduser().absolute()
        method_node = load_method_nodes().get(info.config.get("method", {}).get("name"))
        self.declaration: Declaration = get_declaration(method_node) if method_node else Declaration(title="")
        self.catalogue = MetricCatalog([*self.declaration.create_catalog().values(), *info.metrics])
        self._journal = folder.read_journal()
        self.records: dict[str, Record] = {
            query: self.declaration.record.from_json(entry) for query, entry in self._journal.items()
        }
        self.metrics: dict[str, Any] = folder.read_json(METRICS_FILE) or self._compute_partial_metrics()

    def _compute_partial_metrics(self) -> dict[str, Any]:
        counts = Counter(record.status for record in self.records.values())
        means = summarize_records(self.records.values(), self.catalogue)
        return {"queries": len(self), **{status.value: counts[status] for status in Status}} | means

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each query, with its id, status, reason, classes, value of each metric, and the method's fields.

        A method's field that has a metric's name, as `edits` does, is in the column `NAME_list`.
        """
        import pandas as pd

        metric_names = {name for record in self.records.values() for name in record.measures or {}}
        rows = []
        for query, record in self.records.items():
            metrics = {
                name: total / count if count else None for name, (total, count) in (record.measures or {}).items()
            }
            entry = {f"{key}_list" if key in metric_names else key: item for key, item in self._journal[query].items()}
            entry.pop("measures", None)
            # The column order is: the fields common to all methods, the metrics, and the method's own fields.
            rows.append(Record.from_json(entry).to_json() | metrics | entry)
        return pd.DataFrame(rows, columns=None if rows else list(Record(query="").to_json()))

    def __getitem__(self, query: str | int) -> Explanation:
        query = query if isinstance(query, str) else list(self.records)[query]
        if query not in self.records:
            raise KeyError(f"{self.directory.path} has no query {query!r}.{format_suggestion(query, self.records)}")
        record = self.records[query]
        if self.declaration.draw_stored and record.measures:
            card = import_object("method", self.declaration.draw_stored)(record, self)
        else:
            card = self._render_generic_card(record)
        return Explanation.from_record(copy.deepcopy(self._journal[query]), card, self.read_file)

    def __contains__(self, query: object) -> bool:
        return query in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<Run {self.directory.path}: {len(self)} queries>"

    def _render_generic_card(self, record: Record) -> Card:
        """Render the card of a query with no explanation, or of a method that is not built in."""
        sentence = f"There is no explanation: {record.reason}."
        if record.status is Status.FLIPPED:
            source = format_class_name(str(record.source))
            target = format_class_name(str(record.target))
            sentence = f"The method changed the model's prediction from {source} to {target}."
        query_image = self.load_image(record.query)
        previews = [Picture.create_preview("Query", query_image)] if query_image else []
        counterfactual_path = self._journal[record.query].get("counterfactual")
        if isinstance(counterfactual_path, str):
            counterfactual = Image.open(io.BytesIO(self.read_file(counterfactual_path)), formats=["PNG"])
            previews.append(Picture.create_preview("Counterfactual", counterfactual))
        return Card.of(record, sentence, previews)

    # The `StoredImages` protocol, which a method uses to render the card of a stored record.

    def read_file(self, name: str) -> bytes:
        """Read a file that a record names."""
        return self.directory.read_file(name)

    @cached_property
    def preprocess(self) -> Preprocess | None:
        """The classifier's resize and crop, if the run recorded them."""
        from cfxlab.data.images.preprocess import deserialize_preprocess

        return deserialize_preprocess(self.info.preprocessing) if self.info.preprocessing else None

    def load_image(self, name: str) -> Image.Image | None:
        """Load the image with the id `name`, or return None if the run's images are missing or have changed."""
        sample = self._samples.get(name)
        with suppress(UserError):  # the file has changed since the dataset was opened
            return self._dataset.image(sample) if self._dataset and sample else None
        return None

    @cached_property
    def _samples(self) -> dict[str, Sample]:
        """The run's samples by id, including any mirrored ones, and the sample of `image=` if it is unchanged."""
        if not (dataset := self._dataset):
            return {}
        samples = [*dataset.samples, *(dataset.mirrored if self.config.get("pool") == "mirrored" else ())]
        if image_path := self.config.get("image"):
            with suppress(UserError):
                query = dataset.create_query_sample(self._working_directory / Path(image_path).expanduser())
                if dataset.get_content_hash(query) == self.info.digests.get("image"):
                    samples.append(query)
        return {sample.id: sample for sample in samples}

    @cached_property
    def _dataset(self) -> Dataset | None:
        """The dataset, if it is of a built-in type, needs no download, and is unchanged."""
        node = self.config.get("dataset", {})
        target = str(node.get("_target_"))
        cache = Cache()
        try:
            require(target.startswith("cfxlab.data.") and target in SHARED_SCHEMAS, "they came from a custom dataset")
            known_keys = {field.name for field in fields(SHARED_SCHEMAS[target])} - {"keypoints", "groups"}
            arguments = {key: value for key, value in get_arguments(node).items() if key in known_keys}
            if "root" in known_keys:
                arguments |= self._locate_images(arguments.get("root"))
            with chdir(self._working_directory):  # `image_folder` and a label file's rows may be relative to it
                dataset = import_object("dataset", target)(**arguments)
            dataset = prepare_dataset(dataset, cache)
            require(dataset.digest == self.info.digests.get("data"), "they have changed")
        except UserError as error:
            log_message(f"The cards of {self.directory.path} will lack the images: {str(error).rstrip('.')}.")
            log_message("If they have only moved, pass their directory to load_run as photos=DIRECTORY.")
            return None
        return dataset

    def _locate_images(self, stored_root: str | None) -> dict[str, Path]:
        """Return the dataset arguments that hold the present, absolute location of the images."""
        root = self._working_directory / Path(stored_root).expanduser() if stored_root else None
        if root and root.is_file() and self._root_override and self._root_override.is_dir():
            return {"root": root, "image_folder": self._root_override}
        root = self._root_override or root
        if root is None:
            raise UserError("the run downloaded them")
        return {"root": root}

    @cached_property
    def _working_directory(self) -> Path:
        """The base of the config's relative paths.

        It is the one in `run.json` if that still holds the images. Otherwise the run may have moved together with them,
        or predate that field, so the ancestors of its directory and the current working directory are tried.
        """
        stored = [Path(self.info.working_folder).absolute()] if self.info.working_folder else []
        candidates = [*stored, *self.directory.path.resolve().parents, Path.cwd()]
        existing = [directory for directory in (*stored, Path.cwd()) if directory.is_dir()]
        return next(filter(self._holds_inputs, candidates), existing[0])

    def _holds_inputs(self, directory: Path) -> bool:
        """Return whether the config's paths, relative to `directory`, lead to a file that the run has read."""
        root = directory / Path(self.config.get("dataset", {}).get("root") or "").expanduser()
        paths = [root, *(root / name for name in (*DATASET_MARKERS, *self.records))]
        if image_path := self.config.get("image"):
            paths.append(directory / Path(image_path).expanduser())
        return directory.is_dir() and root.exists() and any(map(Path.is_file, paths))
