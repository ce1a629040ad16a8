"""Read DeepLabCut's CSV files, whose header has the rows scorer, individuals (optional), bodyparts and coords."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cfxlab.data.csv_reader import MAX_TITLE_LINES, SEPARATORS, CsvText, parse_number
from cfxlab.data.keypoints.base import Annotations, compute_bounding_area
from cfxlab.data.names import normalize_name
from cfxlab.data.paths import split_path
from cfxlab.errors import require

UNIQUE_INDIVIDUAL = "single"  # the individual under which DeepLabCut lists the parts that occur once per frame

type Points = dict[str, tuple[float, float]]


def is_table(path: Path) -> bool:
    """Return whether the text file at `path` has DeepLabCut's header."""
    return _detect_separator(CsvText.read(path)) is not None


def select_tables(files: Sequence[Path]) -> list[Path]:
    """Return the DeepLabCut files among `files`. If any are manual labels, leave out the predictions."""
    tables = [file for file in files if file.suffix.lower() == ".csv"]
    collected = [file for file in tables if file.name.startswith("CollectedData")]
    # A project's training-datasets directory contains outdated copies of the labels.
    current = [file for file in collected if "training-datasets" not in file.parts]
    return current or collected or list(filter(is_table, tables))


def read_tables(paths: Sequence[Path], min_likelihood: float) -> Annotations:
    """Read the keypoints of the largest individual in each frame. Those below `min_likelihood` are hidden."""
    annotations = Annotations(units="pixels", has_project_paths=True)
    frame_names: dict[tuple[str, ...], str] = {}  # one frame may be written with either kind of slash
    for path in paths:
        for location, frame, individuals in _iterate_frames(path, min_likelihood):
            frame = frame_names.setdefault(tuple(split_path(frame)), frame)
            unique_points = individuals.pop(UNIQUE_INDIVIDUAL, {})
            largest = max(individuals.values(), key=_measure_size, default={})
            for part, (x, y) in (*unique_points.items(), *largest.items()):
                annotations.add_keypoint(location, frame, part, x, y, visible=True)
    return annotations


def _measure_size(individual: Points) -> tuple[float, int]:
    """Return the bounding area and the number of an individual's visible points."""
    visible = [point for point in individual.values() if math.isfinite(sum(point))]
    return compute_bounding_area(visible) if visible else 0, len(visible)


def _detect_separator(table: CsvText) -> str | None:
    """Return the separator with which the file has DeepLabCut's header, or None."""
    for separator in SEPARATORS:
        if {"bodyparts", "coords"} <= set(map(_get_row_name, table.read_first_rows(separator, MAX_TITLE_LINES))):
            return separator
    return None


def _get_row_name(cells: list[str]) -> str:
    return normalize_name(next(filter(None, cells))).replace(" ", "")


def _iterate_frames(path: Path, min_likelihood: float) -> Iterator[tuple[str, str, dict[str, Points]]]:
    """Yield each row's location in the file, its frame's path, and each individual's points, NaN where hidden."""
    table = CsvText.read(path)
    separator = _detect_separator(table) or ""
    require(separator, f"{path} lacks DeepLabCut's header rows, which start with scorer, bodyparts and coords.")
    rows = table.iterate_rows(separator)
    header = {}
    for _, cells in rows:
        header[_get_row_name(cells)] = cells
        if {"bodyparts", "coords"} <= header.keys():
            break
    columns = _parse_columns(path, header)
    first_value_column = min(index for axes in columns.values() for index in axes.values())
    column_count = len(header["coords"])
    for line, cells in rows:
        location = f"{path}, line {line}"
        if cells in header.values():  # concatenated files repeat their header
            continue
        require(not any(cells[column_count:]), f"{location}: more values than the header has columns.")
        cells += [""] * (column_count - len(cells))
        frame = "/".join(filter(None, cells[:first_value_column]))  # the path takes one column or three
        require(frame, f"{location}: the image name is missing.")
        require(
            not re.fullmatch(r"\d+", frame),
            f"{location}: {frame} is the number of a video's frame. Put each image's file name in the first column.",
        )
        individuals: dict[str, Points] = defaultdict(dict)
        for (individual, part), axes in columns.items():
            values = {axis: parse_number(cells[index], location, separator) for axis, index in axes.items()}
            is_hidden = values.get("likelihood", 1) < min_likelihood
            individuals[individual][part] = (math.nan, math.nan) if is_hidden else (values["x"], values["y"])
        yield location, frame, individuals


def _parse_columns(path: Path, header: dict[str, list[str]]) -> dict[tuple[str, str], dict[str, int]]:
    """Return the column indices of x, y and any likelihood, by individual and part."""
    columns: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    current = {"individuals": "", "bodyparts": ""}
    for index, axis in enumerate(map(normalize_name, header["coords"])):
        if axis in ("x", "y", "likelihood"):
            for row_name in current:  # a spreadsheet's merged cells are empty after the first
                cell = "".join(header.get(row_name, [])[index : index + 1])
                current[row_name] = " ".join(cell.split()) or current[row_name]
            axes = columns[current["individuals"], current["bodyparts"]]
            require(axis not in axes, f"{path}: {current['bodyparts']!r} has two columns for {axis}. Keep one scorer.")
            axes[axis] = index
    require(columns, f"{path}: the row coords has no columns x and y.")
    for (_, part), axes in columns.items():
        require(part and {"x", "y"} <= axes.keys(), f"{path}: the body part {part!r} needs a column x and a column y.")
    return columns
