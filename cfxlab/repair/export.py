"""Export pairs of edited training images with their labels, for training with other code."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import PurePosixPath
from typing import Any

from PIL import Image

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.io import encode_png
from cfxlab.data.labels.columns import IMAGE_HEADING, LABEL_HEADING, SPLIT_HEADING, normalize_heading
from cfxlab.errors import require
from cfxlab.models.classifier import Classifier
from cfxlab.models.labels import NO_CLASS, create_true_label_getter, map_labels_to_classes
from cfxlab.repair.declaration import EXPORT_DIRECTORY
from cfxlab.report.tables import format_csv
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.console import track_progress
from cfxlab.utils.workers import map_parallel

TABLE_FILE = "labels.csv"
METADATA_FILE = "metadata.parquet"  # unlike a CSV file, it declares all classes, and its text needs no escaping
CLASSES_FILE = "classes.json"
PLACEHOLDER_FILE = ".keep"  # creates the directory of a class without images
CUE_STATES = ("without", "with")
NAME_BYTE_LIMIT = 240  # file systems allow 255 bytes, including an index prefix
MAX_STEM_LENGTH = 40
HASH_LENGTH = 8
ENCODING_BATCH_SIZE = 16

type PairFactory = Callable[[Sequence[Sample]], Iterable[tuple[Image.Image, Image.Image]]]


def select_export_samples(dataset: Dataset, classifier: Classifier) -> list[Sample]:
    """Return the training samples that have one of the model's classes. Raise a `UserError` if there are none."""
    get_true_label = create_true_label_getter(classifier.classes, dataset)
    samples = [sample for sample in dataset.split("train") if get_true_label(sample) != NO_CLASS]
    require(samples, "No training image is labeled with one of the model's classes, so there is nothing to export.")
    return samples


class PairExporter:
    """Yields two PNG files for each sample, in class directories, and then the tables that describe them.

    Args:
        dataset: The source of the samples' labels.
        classifier: The model, whose class order the export keeps.
        samples: Some or all of the `select_export_samples`.
        create_pairs: Takes all the samples, and yields each one's image without the cue and with it, in their order.

    Attributes:
        classes: The names that the tables' labels refer to, in the order of the model's outputs.
    """

    def __init__(
        self, dataset: Dataset, classifier: Classifier, samples: Sequence[Sample], create_pairs: PairFactory
    ) -> None:
        self.dataset = dataset
        self.samples = samples
        self.create_pairs = create_pairs
        self.get_true_label = create_true_label_getter(classifier.classes, dataset)
        self.is_multi_label = dataset.multi_label
        output_names = classifier.labels or ([] if self.is_multi_label else classifier.classes)
        self.classes, self.class_indices = _align_classes(output_names, dataset, samples)
        # An image with several labels lies in the directory "no X" or "X" of the label that was audited.
        self.directories = _create_directory_names(classifier.classes if self.is_multi_label else self.classes)

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        """Yield each file's path, relative to the run directory, and its content."""
        for name, content in self._iterate_files():
            yield f"{EXPORT_DIRECTORY}/{name}", content

    def _iterate_files(self) -> Iterator[tuple[str, bytes]]:
        pairs = track_progress("Exporting", self.create_pairs(self.samples), len(self.samples))
        images = (image for pair in pairs for image in pair)
        contents = (png for batch in batched(images, ENCODING_BATCH_SIZE) for png in map_parallel(encode_png, batch))
        columns = self._build_columns()
        yield from zip(columns["file_name"], contents, strict=True)
        for directory in sorted(set(self.directories) - set(map(self._get_directory, self.samples))):
            yield f"{directory}/{PLACEHOLDER_FILE}", b""
        yield CLASSES_FILE, (json.dumps(self.classes, indent=2, ensure_ascii=False) + "\n").encode()
        yield TABLE_FILE, self._format_csv(columns).encode()
        yield METADATA_FILE, self._serialize_parquet(columns)

    def _get_directory(self, sample: Sample) -> str:
        return self.directories[
            self.get_true_label(sample) if self.is_multi_label else self.class_indices[sample.label]
        ]

    def _get_file_name(self, sample: Sample, cue_state: str) -> str:
        stem = _create_unique_name(PurePosixPath(sample.id).stem, sample.id)
        return f"{self._get_directory(sample)}/{stem}-{cue_state}.png"

    def _build_columns(self) -> dict[str, list[Any]]:
        """Return the table's cells by heading, with a row for each file. Labels are indices into `classes`."""
        samples = [sample for sample in self.samples for _ in CUE_STATES]
        states = list(CUE_STATES) * len(self.samples)
        columns: dict[str, list[Any]] = {"file_name": list(map(self._get_file_name, samples, states, strict=True))}
        if self.is_multi_label:
            columns["labels"] = [self._get_indices(sample.labels or ()) for sample in samples]
            if any(sample.uncertain_labels for sample in samples):
                columns["uncertain_labels"] = [self._get_indices(sample.uncertain_labels) for sample in samples]
        else:
            columns["label"] = [self.class_indices[sample.label] for sample in samples]
            source_labels = [self.dataset.classes[sample.label or 0] for sample in samples]
            if source_labels != [self.classes[index] for index in columns["label"]]:
                columns["source_label"] = source_labels
        columns["split"] = ["train"] * len(samples)
        columns["source"] = [sample.id for sample in samples]
        columns["cue"] = states
        columns["group"] = [sample.group or sample.id for sample in samples]
        for name in dict.fromkeys(name for sample in self.samples for name in sample.attributes):
            columns[_create_attribute_heading(name, columns)] = [sample.attributes.get(name) for sample in samples]
        return columns

    def _get_indices(self, labels: Iterable[int]) -> list[int]:
        return sorted({self.class_indices[label] for label in labels})

    def _format_csv(self, columns: Mapping[str, list[Any]]) -> str:
        table = {}
        for heading, cells in columns.items():
            if heading == "label":
                table["label_index"] = cells
                cells = [self.classes[index] for index in cells]
            elif heading in ("labels", "uncertain_labels"):
                cells = [json.dumps([self.classes[index] for index in cell], ensure_ascii=False) for cell in cells]
            table[heading] = cells
        # The prefix keeps a path that starts with a sign from being escaped as a formula.
        table["file_name"] = [f"./{name}" if name[0] in "=+-@" else name for name in table["file_name"]]
        return format_csv(list(table), zip(*table.values(), strict=True))

    def _serialize_parquet(self, columns: Mapping[str, list[Any]]) -> bytes:
        """Return a Parquet file that declares the class names as Hugging Face `datasets` does."""
        import pyarrow
        from pyarrow import parquet

        class_label = {"_type": "ClassLabel", "names": self.classes}
        features: dict[str, Any] = {}
        arrays = {}
        for heading, cells in columns.items():
            if heading == "label":
                features[heading] = class_label
                arrays[heading] = pyarrow.array(cells, pyarrow.int64())
            elif heading in ("labels", "uncertain_labels"):
                features[heading] = {"_type": "List", "feature": class_label}
                arrays[heading] = pyarrow.array(cells, pyarrow.list_(pyarrow.int64()))
            else:
                features[heading] = {"_type": "Value", "dtype": "string"}
                arrays[heading] = pyarrow.array(cells, pyarrow.string())
        buffer = io.BytesIO()
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        parquet.write_table(pyarrow.table(arrays, metadata=metadata), buffer)
        return buffer.getvalue()


def _align_classes(
    output_names: Sequence[str], dataset: Dataset, samples: Sequence[Sample]
) -> tuple[list[str], dict[int | None, int]]:
    """Return the export's class names, and the index among them of each of the dataset's labels.

    The model's outputs come first, each with the dataset's name if exactly one label matches it. The labels that the
    model lacks follow, if `samples` have them or if the dataset is multi-label.
    """
    indices = map_labels_to_classes(output_names, dataset) if output_names else {}
    matches = defaultdict(list)
    for label, name in enumerate(dataset.classes):
        matches[indices.get(label)].append(name)
    names = [matches[index][0] if len(matches[index]) == 1 else name for index, name in enumerate(output_names)]
    used_labels = {sample.label for sample in samples}
    for label, name in enumerate(dataset.classes):
        if label not in indices and (dataset.multi_label or label in used_labels):
            indices[label] = len(names)
            names.append(name)
    return names, indices


def _create_directory_names(classes: Sequence[str]) -> list[str]:
    """Return a distinct directory name for each class. They sort in the classes' order, as ImageFolder requires."""
    names = [
        name
        if _sanitize_name(name) == name and len(name.encode()) < NAME_BYTE_LIMIT
        else _create_unique_name(name, name)
        for name in classes
    ]
    all_names = [*names, TABLE_FILE, METADATA_FILE, CLASSES_FILE]
    if names == sorted(names) and len({name.casefold() for name in all_names}) == len(all_names):
        return names
    digit_count = len(str(len(names) - 1))
    return [f"{index:0{digit_count}}_{name}" for index, name in enumerate(names)]


def _create_attribute_heading(name: str, headings: Iterable[str]) -> str:
    """Return `name`, with a prefix if it is among `headings`, or would be read as that of images, labels or splits."""
    reserved_headings = {*map(normalize_heading, headings), "uncertainlabels"}
    while (heading := normalize_heading(name)) in reserved_headings or any(
        pattern.fullmatch(heading) for pattern in (IMAGE_HEADING, LABEL_HEADING, SPLIT_HEADING)
    ):
        name = f"attribute_{name}"
    return name


def _create_unique_name(name: str, identifier: str) -> str:
    return f"{_sanitize_name(name)[:MAX_STEM_LENGTH]}-{compute_hash(identifier)[:HASH_LENGTH]}"


def _sanitize_name(name: str) -> str:
    return re.sub(r"[/\\\x00-\x1f]|^[.\s]|\s$", "_", name) or "_"
