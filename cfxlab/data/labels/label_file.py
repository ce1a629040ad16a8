"""Load a dataset from a CSV, Parquet or JSON Lines file of paths and labels, with an optional split column."""

import re
from collections.abc import Sequence
from pathlib import Path

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.io import is_image_file
from cfxlab.data.labels.attributes import annotate_from_table
from cfxlab.data.labels.columns import (
    LABEL_HEADING,
    SPLIT_HEADING,
    Columns,
    normalize_heading,
    read_columns,
)
from cfxlab.data.labels.encoding import Labels, apply_class_names, set_labels
from cfxlab.data.labels.label_columns import read_labels
from cfxlab.data.labels.path_resolver import ImagePathResolver
from cfxlab.data.labels.values import (
    MISSING_LABELS,
    normalize_cell,
    parse_indicators,
)
from cfxlab.data.settings import FolderSettings
from cfxlab.data.splits import SPLITS, assign_split_roles, parse_split_name
from cfxlab.errors import UserError, require
from cfxlab.utils.console import log_message

MAX_ROWS = 2_000_000
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".gz", ".tar", ".json")
NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}  # as in Waterbirds and CelebA


def read_label_file(path: Path, settings: FolderSettings) -> Dataset:
    """Load the images that the label file `path` lists, sorted by id. Missing files are recorded in `damaged`."""
    require(
        path.suffix.lower() not in UNSUPPORTED_SUFFIXES and not is_image_file(path),
        f"dataset.root must be a directory of images, or a CSV, Parquet or JSON Lines file, but is {path}.",
    )
    directory = Path(settings.image_folder or path.parent).expanduser()
    require(directory.is_dir(), f"dataset.image_folder: there is no directory at {directory}.")
    resolver = ImagePathResolver(directory, try_working_directory=not settings.image_folder)
    columns = read_columns(path, settings.image_column, (resolver.resolve_path, resolver.search_directory))
    return create_labeled_dataset(columns, resolver, settings)


def create_labeled_dataset(
    columns: Columns,
    resolver: ImagePathResolver,
    settings: FolderSettings,
    default_splits: Sequence[str | None] | None = None,
) -> Dataset:
    """Create the dataset of a table. `default_splits` has each row's split, for a table without a split column."""
    path = columns.path
    directory = Path(settings.image_folder or path.parent).expanduser()
    locations = columns.locations
    row_count = len(locations)
    require(row_count <= MAX_ROWS, f"{path} has {row_count:,} rows, which is over the limit of {MAX_ROWS:,}.")
    split_index, splits = _read_splits(columns, settings)
    if default_splits and split_index is None and settings.split_column is None:
        splits = default_splits
    labels, file_classes, uncertain_labels = read_labels(columns, settings, split_index)
    roles = assign_split_roles(filter(None, splits))
    split_cells = columns.cells[split_index] if split_index is not None else [path.stem] * row_count
    names = columns.cells[columns.image_index]
    files = resolver.resolve_rows(names, locations, labels=labels, splits=split_cells)

    samples: dict[str, Sample] = {}
    first_rows: dict[str, int] = {}  # by image id
    row_samples = []
    for row, (name, location, file) in enumerate(zip(names, locations, files, strict=True)):
        require(name, f"{location}: the image path is missing.")
        image_id = resolver.get_id(file) if file else name
        split = roles.get(splits[row] or "")
        sample = samples.setdefault(image_id, Sample(image_id, None, split, Path(file) if file else None))
        row_samples.append(sample)
        if (first_row := first_rows.setdefault(image_id, row)) != row:
            error_prefix = f"{location}: {name!r} is also on {locations[first_row].removeprefix(f'{path}, ')}"
            require(sample.split == split, f"{error_prefix}, in another split. Keep one.")
            labels[first_row] = _merge_labels(labels[first_row], labels[row], error_prefix)

    annotate_from_table(row_samples, columns, settings)
    ids = sorted(samples)
    # The labels of missing images count too, so that the order of the classes is that of the whole file.
    classes = set_labels(
        [samples[image_id] for image_id in ids],
        [labels[first_rows[image_id]] for image_id in ids],
        file_classes or settings.classes,
    )
    for image_id, row in first_rows.items():
        samples[image_id].uncertain_labels = uncertain_labels.get(row, frozenset())
    existing = [samples[image_id] for image_id in ids if samples[image_id].path]
    require(
        existing,
        f"None of the images in {path}, such as {ids[0]!r}, is in or below {directory}. "
        "Set dataset.image_folder to the directory that contains them.",
    )
    errors = {  # records store this text as their `reason`
        image_id: f"{locations[first_rows[image_id]]}: there is no photo {image_id!r} in or below {directory}."
        for image_id in ids
        if not samples[image_id].path
    }
    return apply_class_names(Dataset(classes, existing, damaged=errors), settings.classes if file_classes else None)


def _merge_labels(first: Labels, second: Labels, error_prefix: str) -> Labels:
    """Merge the labels of two rows for the same image."""
    if isinstance(first, frozenset) and isinstance(second, frozenset):
        return first | second
    require(
        first is None or second is None or str(first).casefold() == str(second).casefold(),
        f"{error_prefix}, with another label. Keep one, or set dataset.label_separator=bar for multi-label images.",
    )
    return second if first is None else first


def _read_splits(columns: Columns, settings: FolderSettings) -> tuple[int | None, Sequence[str | None]]:
    """Return the index of the split column or None, and "train", "val", "test" or None for each row."""
    indices: list[int] = []
    if settings.split_column is None:
        indices = [
            index
            for index in range(len(columns.cells))
            if index != columns.image_index and _is_split_column(columns, index)
        ]
        require(
            len(indices) < 2, f"{columns.path} has splits in {columns.format_names(indices)}. Set dataset.split_column."
        )
    elif settings.split_column != "none":
        indices = [columns.find_index("split_column", settings.split_column)]
    if not indices:
        return None, [None] * len(columns.locations)
    (index,) = indices
    cells = columns.cells[index]
    if (flagged_split := _get_flagged_split(columns, index)) and (flags := parse_indicators(cells)):
        other_split = "test" if flagged_split == "train" else "train"
        return index, [flagged_split if flag else other_split for flag in flags]
    split_by_cell = {cell: parse_split_name(cell) for cell in dict.fromkeys(cells)}
    numbers = {normalize_cell(cell) for cell in split_by_cell if cell.casefold() not in MISSING_LABELS}
    if {"0", "2"} <= numbers <= NUMBERED_SPLITS.keys():
        log_message(f"In {columns.path}, split 0 is read as train, 1 as val and 2 as test (dataset.split_column).")
        split_by_cell = {cell: NUMBERED_SPLITS.get(normalize_cell(cell)) for cell in split_by_cell}
    for cell, split in split_by_cell.items():
        if not split and cell.casefold() not in MISSING_LABELS:
            raise UserError(
                f"{columns.locations[cells.index(cell)]}: the split {cell!r} is none of train, "
                "val and test. Write one of those, or set dataset.split_column=none."
            )
    return index, [split_by_cell[cell] for cell in cells]


def _get_flagged_split(columns: Columns, index: int) -> str | None:
    """Return the split that a boolean column indicates, with a heading such as `is_valid` or `is_training_image`."""
    heading = normalize_heading(columns.headings[index])
    if match := re.fullmatch(r"is(.+?)(image|img)?", heading):
        return parse_split_name(match[1])
    # A column named `train` may be a class among indicator columns, unless the file has a label column.
    has_label_column = any(LABEL_HEADING.fullmatch(normalize_heading(other)) for other in columns.headings)
    split = SPLITS.get(heading)
    return split if split and has_label_column and parse_indicators(columns.cells[index]) else None


def _is_split_column(columns: Columns, index: int) -> bool:
    heading = normalize_heading(columns.headings[index])
    if SPLIT_HEADING.fullmatch(heading) or _get_flagged_split(columns, index):
        return True
    splits = {parse_split_name(cell) for cell in set(columns.cells[index]) if cell}
    return bool(splits) and None not in splits and not LABEL_HEADING.fullmatch(heading)
