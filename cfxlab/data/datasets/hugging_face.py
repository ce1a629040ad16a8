"""List the images of a Hugging Face `datasets.Dataset` through its own methods, without importing that library."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cfxlab.data.datasets.indexed import Entry, ImageReader, Listing
from cfxlab.data.datasets.items import IMAGE_KEYS, LABEL_KEYS, annotate_entry, get_absolute_path
from cfxlab.data.labels.attributes import get_attribute_names, get_group_name
from cfxlab.data.labels.encoding import normalize_class_names, normalize_labels
from cfxlab.data.settings import FolderSettings
from cfxlab.errors import require
from cfxlab.utils.console import track_progress


def is_hugging_face(source: object) -> bool:
    """Return whether `source` is a dataset object of the `datasets` library."""
    return any(cls.__module__.startswith("datasets.") for cls in type(source).__mro__) and hasattr(source, "features")


def list_hugging_face(source: Any, indices: Sequence[int], settings: FolderSettings) -> Listing:
    """List the rows of `source` at `indices` as they are stored, ignoring its format and transform.

    No image is decoded. `settings` selects the columns and gives the black and white levels.
    """
    features = source.features
    image_columns = [name for name, feature in features.items() if type(feature).__name__ == "Image"]
    image_column = _select_column("image_column", settings.image_column, features, image_columns, IMAGE_KEYS)
    require(image_column, f"The dataset has no column of images among {list(features)}. Set image_column.")
    group_column = _select_column("group_column", get_group_name(settings), features, [], ())
    attribute_columns = [
        _select_column("attribute_columns", name, features, [], ()) for name in get_attribute_names(settings)
    ]
    annotation_columns = list(filter(None, [group_column, *attribute_columns]))
    label_columns = [name for name in features if name.casefold() in ("label", "labels")] or [
        name for name, feature in features.items() if _get_class_names(feature) and name not in annotation_columns
    ]
    label_column = _select_column("label_column", settings.label_column, features, label_columns, LABEL_KEYS)

    arrow = source.with_format("arrow")  # a copy, which returns encoded files and applies no transform
    labels = arrow.select_columns([label_column])[:][label_column].to_pylist() if label_column else [None] * len(source)
    annotations = {name: _read_annotations(arrow, name) for name in annotation_columns}
    is_encoded = image_column in image_columns
    encoded = arrow.select_columns([image_column])
    decoded = source.with_format(None if is_encoded else "numpy").select_columns([image_column])
    entries = []
    for index in track_progress("Reading images", indices, len(indices)):
        fetch = partial(_fetch_encoded, encoded, decoded, index) if is_encoded else partial(_get_cell, decoded, index)
        name = str(index)
        value = fetch()
        entry = Entry(name, f"Row {name} has no image.", normalize_labels(labels[index], f"row {name}"))
        annotate_entry(entry, {column: values[index] for column, values in annotations.items()}, settings)
        if isinstance(value, str):
            entry.id = None
            entry.image = get_absolute_path(value)
        elif value is not None:
            entry.image = ImageReader.from_image(fetch, value, name, settings)
        entries.append(entry)
    return Listing(entries, _get_class_names(features[label_column]) if label_column else None)


def _select_column(
    key: str, requested: Any, features: Any, typed_columns: list[str], default_names: Sequence[str]
) -> str | None:
    """Return the `requested` column, or else the one with a default name, or the only one of the right type."""
    if requested is not None:
        is_valid = requested == "none" or (isinstance(requested, str) and requested in features)
        require(is_valid, f"{key}: there is no column {requested!r} among {list(features)}.")
        return None if requested == "none" else requested
    column = next((name for name in default_names if name in (typed_columns or features)), None)
    require(column or len(typed_columns) < 2, f"The dataset has the columns {typed_columns}. Set {key} to one of them.")
    return column or next(iter(typed_columns), None)


def _get_class_names(feature: Any) -> list[str] | None:
    """Return the names of a ClassLabel feature, or of a list of them."""
    names = getattr(getattr(feature, "feature", feature), "names", None)
    return normalize_class_names(names) if names else None


def _read_annotations(arrow: Any, column: str) -> list[Any]:
    """Return the values of `column`, with the indices of a ClassLabel as its names."""
    values = arrow.select_columns([column])[:][column].to_pylist()
    names = dict(enumerate(getattr(arrow.features[column], "names", ())))
    return list(map(names.get, values)) if names else values


def _get_cell(table: Any, index: int) -> Any:
    return next(iter(table[index].values()))


def _fetch_encoded(encoded: Any, decoded: Any, index: int) -> Any:
    """Return the bytes of the row's file, or its local path. The library decodes an archived or remote image."""
    cell = encoded[index].column(0)[0].as_py()
    if cell is None or cell["bytes"] is not None:
        return cell and cell["bytes"]
    return _get_cell(decoded, index) if "://" in cell["path"] else str(Path(cell["path"]))
