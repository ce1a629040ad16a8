"""Read CSV keypoint files with one row per keypoint (long format) or one row per image (wide format)."""

import re
from collections.abc import Iterator
from pathlib import Path

from cfxlab.data.csv_reader import MAX_TITLE_LINES, SEPARATORS, CsvText, parse_flag, parse_number
from cfxlab.data.keypoints.base import Annotations
from cfxlab.data.names import normalize_unnumbered_name
from cfxlab.errors import UserError, require

# The accepted headings of each column, in order of priority. The first is the canonical name.
COLUMN_ALIASES = (
    ("image", "photo", "file", "filename", "file name", "image name", "path", "image path"),
    ("part", "keypoint", "name", "part name", "label"),
    ("visible", "visibility", "v"),
)


def read_keypoint_csv(path: Path) -> Annotations:
    """Read a CSV keypoint file in long or wide format."""
    annotations = Annotations()
    percent_signs: set[bool] = set()  # whether each positive coordinate has a % sign
    for location, row, separator in _iterate_records(path):
        require(row["image"], f"{location}: the image name is missing.")
        if "part" in row and "x" in row:
            require(row["part"], f"{location}: the part name is missing.")
            cells = {row["part"]: (row["x"], row["y"], row.get("visible", ""))}
        else:
            parts = [column.removesuffix(" x") for column in row if column.endswith(" x")]
            cells = {part: (row[f"{part} x"], row[f"{part} y"], row.get(f"{part} visible", "")) for part in parts}
        for part, (*texts, flag) in cells.items():
            x, y = (parse_number(text.removesuffix("%").strip(), location, separator) for text in texts)
            percent_signs |= {text.endswith("%") for text, value in zip(texts, (x, y), strict=True) if value > 0}
            require(
                len(percent_signs) < 2, f"{location}: only some coordinates have a % sign. Write all in the same units."
            )
            annotations.add_keypoint(location, row["image"], part, x, y, parse_flag(flag, location) != 0)
    annotations.units = "percent" if True in percent_signs else None
    return annotations.validate(path)


def _iterate_records(path: Path) -> Iterator[tuple[str, dict[str, str], str]]:
    """Yield each row's location in the file, its cells by column name, and the file's separator.

    The header is the first line that names the required columns with some separator.
    """
    table = CsvText.read(path)
    for separator in SEPARATORS:
        rows = table.iterate_rows(separator)
        line, header = next(
            ((line, names) for line, cells in rows if (names := _parse_header(cells)) or line > MAX_TITLE_LINES),
            (0, None),
        )
        if not header:
            continue
        column_names = [name for name in header if name]
        require(
            len(set(column_names)) == len(column_names), f"{path}, line {line}: two columns have equivalent headings."
        )
        for line, cells in rows:
            location = f"{path}, line {line}"
            require(not any(cells[len(header) :]), f"{location}: more values than the header has columns.")
            if _parse_header(cells) != header:
                yield location, dict(zip(header, cells + [""] * len(header), strict=False)), separator
        return
    raise UserError(
        f"{path} needs a header with the columns image, part, x, y, or with image, beak_x, beak_y and so on."
    )


def _parse_header(cells: list[str]) -> list[str] | None:
    """Return the canonical column names, such as "image" and "beak x", or None if `cells` is not a header."""
    names = [re.sub(r"[ .-]+(?=[xy]$)", " ", normalize_unnumbered_name(cell)) for cell in cells]
    names = [re.sub(r"[ .-]+(v|vis|visible|visibility)$", " visible", name) for name in names]
    for aliases in COLUMN_ALIASES:
        if alias := next((alias for alias in aliases if alias in names), None):
            names[names.index(alias)] = aliases[0]
    x_parts, y_parts = ({name[:-2] for name in names if name.endswith(axis)} for axis in (" x", " y"))
    is_long_format = {"part", "x", "y"} <= set(names)
    is_wide_format = x_parts and x_parts == y_parts and "x" not in names
    return names if "image" in names and (is_long_format or is_wide_format) else None
