"""Load a directory whose labels are in metadata files, as in the ImageFolder layout of Hugging Face."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cfxlab.data.base import Dataset
from cfxlab.data.labels.attributes import annotate_from_table, get_attribute_names, get_group_name
from cfxlab.data.labels.columns import Columns, normalize_heading, read_columns
from cfxlab.data.labels.label_columns import find_label_headings
from cfxlab.data.labels.label_file import create_labeled_dataset
from cfxlab.data.labels.path_resolver import ImagePathResolver
from cfxlab.data.settings import FolderSettings
from cfxlab.data.splits import SPLITS, parse_split_name
from cfxlab.errors import UserError, require
from cfxlab.utils.console import log_message

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read_metadata_files(
    root: Path, files: Sequence[Path], images: Sequence[Path], settings: FolderSettings
) -> Dataset | None:
    """Load the images that the metadata `files` list, or return None if the directory is complete without them.

    Args:
        root: The dataset's directory.
        files: The metadata files below `root`. The paths in each are relative to its own directory.
        images: All the images below `root`, relative to it.
        settings: The keys that select the columns.
    """
    directories = {image.parts[:-1] for image in images}
    class_names = {next((name for name in parts if name.casefold() not in SPLITS), None) for parts in directories}
    # Class directories, or a flat directory of unlabeled images, are a dataset whatever files lie beside them.
    is_optional = (len(class_names - {None}) > 1 or directories == {()}) and settings.label_column is None
    try:
        tables = [_read_table(file, settings) for file in files]
    except UserError:
        if not is_optional:
            raise
        tables = []
    labeled_tables = [table for table in tables if find_label_headings(table.headings)]
    if is_optional and not any("file_name" in table.headings for table in labeled_tables):
        if get_group_name(settings) is None and not get_attribute_names(settings):
            log_message(f"Ignoring {files[0]}. To take the labels from it, set dataset.label_column.")
        return None

    require(
        labeled_tables or settings.label_column is not None,
        f"{files[0]} has no column named label. Set dataset.label_column to one of {tables[0].headings}, or to none.",
    )
    require(not settings.image_folder, f"dataset.image_folder is for one label file. Set dataset.root={files[0]}.")
    columns = _concatenate_tables(tables)
    resolver = ImagePathResolver(root, try_working_directory=False)
    splits = [_get_split(resolver.get_id(path)) for path in columns.cells[columns.image_index]]
    dataset = create_labeled_dataset(columns, resolver, replace(settings, image_folder=str(root)), splits)
    if (unlisted_count := len(images) - len(dataset.samples)) > 0:
        log_message(f"Ignoring {unlisted_count:,} images below {root} that no {files[0].name} lists.")
    return dataset


def annotate_from_metadata(dataset: Dataset, root: Path, files: Sequence[Path], settings: FolderSettings) -> None:
    """Set the groups and attributes of the images in the class directories of `root` from its metadata `files`."""
    if get_group_name(settings) is None and not get_attribute_names(settings):
        return
    require(
        files,
        f"dataset.group_column and dataset.attribute_columns name columns of a label file, but {root} is a directory "
        "without a metadata.csv. Add one with a file_name column, or set dataset.root to a CSV file.",
    )
    columns = _concatenate_tables([_read_table(file, settings) for file in files])
    resolver = ImagePathResolver(root, try_working_directory=False)
    samples = {sample.id: sample for sample in dataset.samples}
    paths = columns.cells[columns.image_index]
    annotate_from_table([samples.get(path and resolver.get_id(path)) for path in paths], columns, settings)


def _read_table(file: Path, settings: FolderSettings) -> Columns:
    """Read a metadata file, and make the paths in its image column absolute."""
    resolver = ImagePathResolver(file.parent, try_working_directory=False)
    table = read_columns(file, settings.image_column, (resolver.resolve_path, resolver.search_directory))
    names = table.cells[table.image_index]
    row_count = len(names)
    paths = resolver.resolve_rows(names, table.locations, labels=[None] * row_count, splits=[""] * row_count)
    table.cells[table.image_index] = [
        path or (name and f"{resolver.directory}{os.sep}{name}") for name, path in zip(names, paths, strict=True)
    ]
    return table


def _concatenate_tables(tables: Sequence[Columns]) -> Columns:
    """Concatenate the rows of `tables` by heading. A table may lack columns, as a test split without labels does."""
    widest = max(tables, key=lambda table: len(table.headings))
    headings = list(map(normalize_heading, widest.headings))
    cells: list[list[str]] = [[] for _ in headings]
    for table in tables:
        table_headings = list(map(normalize_heading, table.headings))
        require(
            set(table_headings) <= set(headings) and table_headings[table.image_index] == headings[widest.image_index],
            f"{table.path} and {widest.path} have different columns. Give them the same headings.",
        )
        by_heading = dict(zip(table_headings, table.cells, strict=True))
        aligned = [by_heading.get(heading, [""] * len(table.locations)) for heading in headings]
        for column, table_cells in zip(cells, table.cells if table_headings == headings else aligned, strict=True):
            column += table_cells
    return replace(widest, cells=cells, locations=[location for table in tables for location in table.locations])


def _get_split(image_id: str) -> str | None:
    return next(filter(None, map(parse_split_name, image_id.split("/")[:-1])), None)
