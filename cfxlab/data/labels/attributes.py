"""Read each image's group and attributes, from a table's columns or from Python values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cfxlab.data.base import Sample
from cfxlab.data.images.arrays import is_array, to_numpy
from cfxlab.data.labels.columns import Columns
from cfxlab.data.labels.values import MISSING_LABELS, normalize_cell
from cfxlab.data.settings import FolderSettings
from cfxlab.errors import UserError, require

COLUMN_KEYS = ("group_column", "attribute_columns")
ANNOTATION_HINT = "Pass one value per image instead, as in group_column=patients, attribute_columns={'site': sites}."


def get_attribute_names(settings: FolderSettings) -> list[Any]:
    """Return `settings.attribute_columns` as a list of headings or 1-based indices."""
    requested = settings.attribute_columns
    if requested is None or isinstance(requested, str | int):
        return [] if requested in (None, "none") else [requested]
    require(
        isinstance(requested, Iterable) and not hasattr(requested, "items"),
        f"dataset.attribute_columns must be a list of headings, but is a {type(requested).__name__}.",
    )
    return list(requested)


def get_group_name(settings: FolderSettings) -> str | int | None:
    """Return `settings.group_column` as a heading or a 1-based index, or None."""
    requested = settings.group_column
    require(
        isinstance(requested, str | int | None),
        f"dataset.group_column must be one heading, but is a {type(requested).__name__}.",
    )
    return None if requested == "none" else requested


def find_annotation_columns(columns: Columns, settings: FolderSettings) -> tuple[int | None, list[int]]:
    """Return the index of the group column or None, and the indices of the attribute columns."""
    group_name = get_group_name(settings)
    group_index = None if group_name is None else columns.find_index("group_column", group_name)
    return group_index, [columns.find_index("attribute_columns", name) for name in get_attribute_names(settings)]


def annotate_from_table(row_samples: Sequence[Sample | None], columns: Columns, settings: FolderSettings) -> None:
    """Set the `group` and `attributes` of each row's sample. The rows of one sample must not conflict."""
    group_index, attribute_indices = find_annotation_columns(columns, settings)
    if group_index is not None:
        for sample, value in _read_column(row_samples, columns, group_index, "group_column").items():
            sample.group = value
    for index in attribute_indices:
        for sample, value in _read_column(row_samples, columns, index, "attribute_columns").items():
            sample.attributes = {**sample.attributes, columns.headings[index] or f"column {index + 1}": value}


def format_annotation(value: Any) -> str | None:
    """Return a cell or a Python, NumPy or torch scalar as normalized text, or None if it is missing."""
    if is_array(value):
        array = to_numpy(value)
        value = array.squeeze().tolist() if array.dtype.kind in "buif" else array.squeeze()
    if value is None:
        return None
    text = normalize_cell(str(value))
    return None if text.casefold() in (*MISSING_LABELS, "<na>", "nat") else text


def format_attributes(values: Mapping[Any, Any]) -> dict[str, str]:
    """Return the `values` that are not missing, as text."""
    return {str(name): text for name, value in values.items() if (text := format_annotation(value)) is not None}


def annotate_from_values(targets: Sequence[Any], groups: Iterable[Any] | None, attributes: Any) -> None:
    """Set the `group` and `attributes` of `targets`.

    Args:
        targets: Samples or entries.
        groups: One value per target, or None.
        attributes: A mapping or a DataFrame with one value per target under each name, or None.
    """

    def format_column(key: str, column: Iterable[Any]) -> list[str | None]:
        require(isinstance(column, Iterable) and not isinstance(column, str), f"{key} must have one value per image.")
        values = list(map(format_annotation, column))
        require(len(values) == len(targets), f"There are {len(targets):,} images but {len(values):,} values in {key}.")
        return values

    if groups is not None:
        for target, value in zip(targets, format_column("group_column", groups), strict=True):
            target.group = value
    for name, column in () if attributes is None else attributes.items():
        for target, value in zip(targets, format_column(f"attribute_columns[{name!r}]", column), strict=True):
            target.attributes = {**target.attributes, **format_attributes({name: value})}


def _read_column(row_samples: Sequence[Sample | None], columns: Columns, index: int, key: str) -> dict[Sample, str]:
    """Return each sample's value in the column `index`, unless it is missing."""
    texts = {cell: format_annotation(cell) for cell in set(columns.cells[index])}
    values: dict[Sample, str] = {}
    for sample, cell, location in zip(row_samples, columns.cells[index], columns.locations, strict=True):
        if sample and (text := texts[cell]) is not None and values.setdefault(sample, text) != text:
            raise UserError(
                f"{location}: {sample.id} has {text!r} in column {columns.format_names([index])}, but "
                f"{values[sample]!r} in an earlier row. Keep one."
            )
    require(values, f"dataset.{key}: column {columns.format_names([index])} of {columns.path} is empty.")
    return values
