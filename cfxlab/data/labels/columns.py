"""Infer the layout of a file of images and labels: its separator, its header and its image column."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from cfxlab.data.csv_reader import MAX_TITLE_LINES, SEPARATORS, CsvText
from cfxlab.data.labels.records import RECORD_SUFFIXES, read_records
from cfxlab.data.names import normalize_name
from cfxlab.data.paths import has_image_suffix
from cfxlab.errors import UserError, format_suggestion, require

# These match the result of `normalize_heading`.
IMAGE_HEADING = re.compile(r"(image|img|photo|picture)?(file)?s?(path|name|id|index)?s?")
LABEL_HEADING = re.compile(
    r"(true|gt|finding)?(labels?|class(es)?|category|categories|targets?|tags?|y|species|groundtruth)"
    r"(name|id|idx|index)?s?"
)
SPLIT_HEADING = re.compile(r"(data)?split(name)?|set|subset|partition|traintest")
PROBE_ROW_COUNT = 200  # the rows at the top of the file from which the layout is inferred
MAX_LISTED_COLUMNS = 12  # in a message

type ImageLookup = Callable[[str], object]  # returns the image that a cell names, or None


def normalize_heading(heading: str) -> str:
    """Return the letters and digits of `heading`, case-folded."""
    return re.sub(r"[\W_]", "", normalize_name(heading))


@dataclass
class Columns:
    """The rows below the header, in column-major order."""

    path: Path
    headings: list[str]  # all empty if the file has no header
    cells: list[list[str]]  # [column][row]
    locations: list[str]  # each row's file and line, for messages
    image_index: int  # the column that names the images
    class_names: dict[str, list[str]] = field(default_factory=dict)  # those that the file declares, by heading

    def find_index(self, key: str, requested: object) -> int:
        """Return the index of the column that the setting `key` requests by its heading or its 1-based index."""
        index = _find_column(requested, self.headings)
        if index is None:
            raise UserError(
                f"dataset.{key}: {self.path} has no column {requested!r}. "
                f"It has {self.format_names(range(len(self.cells)))}.{format_suggestion(str(requested), self.headings)}"
            )
        return index

    def format_names(self, indices: Sequence[int]) -> str:
        """Format the columns at `indices` for a message."""
        return ", ".join(
            repr(self.headings[index]) if self.headings[index] else str(index + 1)
            for index in indices[:MAX_LISTED_COLUMNS]
        )


@dataclass
class _Layout:
    """One candidate interpretation of the top of the file."""

    separator: str  # empty for a format whose first row is always the header
    image_index: int
    header: list[str]  # empty if there is none
    first_data_row: int
    images: set[object]  # those that the image column resolves to
    score: tuple[int, ...]  # the highest wins


def read_columns(path: Path, image_column: object, lookups: Sequence[ImageLookup]) -> Columns:
    """Read a label file. The column whose cells name images determines the separator and the first data row.

    Args:
        path: The CSV, Parquet or JSON Lines file.
        image_column: The heading or 1-based index of the image column. None infers it.
        lookups: Functions that resolve a cell to an image. A later one is tried only if the earlier ones find none.
    """
    if path.suffix.lower() in RECORD_SUFFIXES:
        all_rows, class_names = read_records(path)
        probe = [cells for _, cells in all_rows[:PROBE_ROW_COUNT]]
        layout = _select_layout(path, {"": probe}, image_column, lookups)
        rows = all_rows[1:]
        has_unclosed_quote = False
    else:
        table = CsvText.read(path)
        class_names = {}
        probes = {separator: table.read_first_rows(separator, PROBE_ROW_COUNT) for separator in (*SEPARATORS, " ")}
        layout = _select_layout(path, probes, image_column, lookups)
        rows = [
            (f"line {line}", cells)
            for line, cells in islice(table.iterate_rows(layout.separator), layout.first_data_row, None)
            if not _is_non_data_row(cells, layout)
        ]
        has_unclosed_quote = table.text.count('"') % 2 == 1
    require(rows, f"{path} lists no image.")
    column_count = len(layout.header) or max(len(cells) for _, cells in rows[:PROBE_ROW_COUNT])
    for position, cells in rows:
        if has_unclosed_quote and (cell := next((cell for cell in cells if "\n" in cell), None)):
            raise UserError(f"{path}: the quote before {cell.splitlines()[0]!r} is never closed.")
        if any(cells[column_count:]):
            raise UserError(f"{path}, {position}: more values than columns. Put quotes around a value with commas.")
        cells += [""] * (column_count - len(cells))
    columns = [[cells[index] for _, cells in rows] for index in range(column_count)]
    locations = [f"{path}, {position}" for position, _ in rows]
    return Columns(path, layout.header or [""] * column_count, columns, locations, layout.image_index, class_names)


def _select_layout(
    path: Path, probes: dict[str, list[list[str]]], image_column: object, lookups: Sequence[ImageLookup]
) -> _Layout:
    """Return the best layout of `probes`, the first rows by separator. Raise if there is none, or a conflicting tie."""
    for lookup in lookups:
        layouts = [
            layout
            for separator, rows in probes.items()
            for layout in _propose_layouts(separator, rows, image_column, lookup)
        ]
        if any(layout.images for layout in layouts):
            break
    require(
        layouts,
        f"{path} has no column {'of images' if image_column is None else repr(image_column)}. It must be a "
        "table such as image,label. Set dataset.image_column to the heading or index of the paths, and "
        "dataset.image_folder to their base directory.",
    )
    best = max(layouts, key=lambda layout: layout.score)
    ties = [layout for layout in layouts if (layout.separator, layout.score) == (best.separator, best.score)]
    require(
        all(layout.images == best.images for layout in ties),
        f"Columns {' and '.join(str(layout.image_index + 1) for layout in ties)} of {path} name images. "
        "Set dataset.image_column to one of them.",
    )
    return best


def _propose_layouts(separator: str, rows: list[list[str]], requested: object, lookup: ImageLookup) -> list[_Layout]:
    """Return a layout for each column that may name the images with this `separator`."""
    layouts = []
    for column in range(max(map(len, rows), default=0)):
        cells = [_get_cell(row, column) for row in rows]
        image_by_cell = {cell: image for cell in set(cells) if cell and (image := lookup(cell))}
        first_image_row = next(
            (row for row, cell in enumerate(cells) if cell in image_by_cell or has_image_suffix(cell)), len(rows)
        )
        header_row = _find_header_row(rows, first_image_row, column, requested) if separator else 0
        header = [] if header_row is None else rows[header_row]
        heading = normalize_heading(_get_cell(header, column))
        has_image_heading = bool(heading and IMAGE_HEADING.fullmatch(heading))
        if requested is not None and _find_column(requested, header or [""] * (column + 1)) != column:
            continue
        if first_image_row < len(rows) or has_image_heading or (requested is not None and header):
            data_rows = rows[first_image_row:]
            images = set(image_by_cell.values())
            mostly_suffixed = sum(map(has_image_suffix, cells)) * 2 > len(data_rows)
            mostly_separated = sum(len(row) > 1 for row in data_rows) * 2 > len(data_rows) and separator != " "
            is_specific = heading not in ("id", "index", "name")
            score = (bool(images), mostly_suffixed, has_image_heading, len(images), mostly_separated, is_specific)
            first_data_row = first_image_row if header_row is None else header_row + 1
            layouts.append(_Layout(separator, column, header, first_data_row, images, score))
    return layouts


def _find_header_row(rows: list[list[str]], first_image_row: int, column: int, requested: object) -> int | None:
    """Return the index of the header, given that the first image is at `first_image_row` and `column`."""
    for index in reversed(range(min(first_image_row, MAX_TITLE_LINES))):
        row = rows[index]
        heading = normalize_heading(_get_cell(row, column))
        if heading and (IMAGE_HEADING.fullmatch(heading) or heading == normalize_heading(str(requested))):
            return index
        if len(row) > max(column, 1) and any(
            LABEL_HEADING.fullmatch(normalize_heading(cell)) for cell in row if len(cell) > 1
        ):
            return index
    if not 0 < first_image_row < len(rows):
        return None
    # Unrecognized headings fill their row, unlike a title, and do not recur in the data.
    row = rows[first_image_row - 1]
    data_rows = rows[first_image_row:]
    is_filled = sum(map(bool, row)) >= max(2, sum(map(bool, data_rows[0])) - 1)
    recurs = any(cell and cell == other for cells in data_rows for cell, other in zip(row, cells, strict=False))
    return first_image_row - 1 if is_filled and not recurs else None


def _is_non_data_row(cells: list[str], layout: _Layout) -> bool:
    """Return whether a row is a repeated header, a comment or a spreadsheet's total."""
    if has_image_suffix(_get_cell(cells, layout.image_index)):
        return False
    return (
        cells == layout.header
        or cells[0].startswith("#")
        or normalize_heading(cells[0]) in ("total", "grandtotal", "sum")
    )


def _get_cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _find_column(requested: object, headings: list[str]) -> int | None:
    """Return the index of the `requested` heading or 1-based index. An exact heading beats a normalized one."""
    name = str(requested)
    for normalize in (str, normalize_heading):
        for index, heading in enumerate(headings):
            if heading and normalize(heading) == normalize(name):
                return index
    return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(headings) else None
