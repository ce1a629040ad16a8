"""Read a Parquet or JSON Lines label file as rows of text, like those of a CSV file."""

import json
from pathlib import Path
from typing import Any

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.files import read_text

RECORD_SUFFIXES = (".parquet", ".jsonl")

type Rows = list[tuple[str, list[str]]]  # each row's position in its file, such as "line 2", and its cells


def read_records(path: Path) -> tuple[Rows, dict[str, list[str]]]:
    """Return the rows, the header first, and the class names that the file declares, by heading."""
    records, class_names = _read_parquet(path) if path.suffix.lower() == ".parquet" else (_read_json_lines(path), {})
    headings = list(dict.fromkeys(heading for record in records.values() for heading in record))
    rows = [
        (position, [_format_cell(record.get(heading), class_names.get(heading, [])) for heading in headings])
        for position, record in records.items()
    ]
    return [("header", headings), *rows], class_names


def _read_json_lines(path: Path) -> dict[str, dict[str, Any]]:
    records = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {line_number} is not valid JSON: {summarize_error(error)}") from error
            require(isinstance(record, dict), f"{path}, line {line_number} must be a JSON object.")
            records[f"line {line_number}"] = record
    return records


def _read_parquet(path: Path) -> tuple[dict[str, dict[str, Any]], dict[str, list[str]]]:
    """Return the records, and the names of each ClassLabel column of a file that Hugging Face `datasets` wrote."""
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.read_table(path)
        metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features") or {}
    except (ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a Parquet file: {summarize_error(error)}") from error
    first_cells = [cell for record in table.slice(0, 1).to_pylist() for cell in record.values()]
    require(
        not any(isinstance(cell, dict) and cell.get("bytes") for cell in first_cells),
        f"{path} embeds its images. Pass datasets.Dataset.from_parquet(...) from Python, or list image files in it.",
    )
    headings = [name for name in table.column_names if not name.startswith("__index_level_")]  # pandas' own index
    records = {f"row {number}": record for number, record in enumerate(table.select(headings).to_pylist(), 1)}
    elements = {name: feature.get("feature", feature) for name, feature in features.items() if "_type" in feature}
    return records, {name: feature["names"] for name, feature in elements.items() if "names" in feature}


def _format_cell(value: Any, class_names: list[str]) -> str:
    """Return `value` as text, with class indices as their `class_names`. Of a nested object, only `path` is kept."""
    if isinstance(value, dict):
        value = value.get("path")
    if isinstance(value, list):
        return str([_format_cell(element, class_names) for element in value])
    if class_names and isinstance(value, int) and value < len(class_names):
        return class_names[value] if value >= 0 else ""
    return "" if value is None else str(value).strip()
