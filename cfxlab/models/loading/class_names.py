"""Read a model's class names from its checkpoint or from the user's list."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from cfxlab.errors import UserError, require
from cfxlab.models.loading.placeholders import InertObject
from cfxlab.utils.console import log_message
from cfxlab.utils.files import read_json, read_text

CLASS_KEYS = ("classes", "class_names", "class_to_idx", "label_names", "id2label", "idx_to_class")
# A number, a separator and a name: "3 gull", "3: gull", "3,gull" or "3. gull".
NUMBERED_LINE = re.compile(r"(\d{1,9})(\s*[:,;]\s*|\.?\s+)(\S.*)")
MAX_SECTION_DEPTH = 5  # of the nested mappings in which class names are searched for
MIN_DISTINCT_NAME_FRACTION = 0.9  # a long list may repeat a few names, as ImageNet repeats "crane"


def extract_class_names(content: Mapping[str, Any]) -> list[str] | None:
    """Return the least nested class names in a checkpoint or config, in the model's order, or None if it has none."""
    sections = [content]
    unreadable_keys = []
    for _ in range(MAX_SECTION_DEPTH):
        entries = [{key: section[key] for key in CLASS_KEYS if key in section} for section in sections]
        candidates = [
            names for entry in entries if (names := next(filter(None, map(parse_class_names, entry.values())), []))
        ]
        if candidates:
            is_unique = all(names == candidates[0] for names in candidates)
            require(is_unique, "The model's file holds different lists of class names. Set model.classes.")
            return candidates[0]
        unreadable_keys += [key for entry in entries for key in entry if _is_unreadable(entry[key])]
        children = {id(value): value for section in sections for value in section.values()}
        sections = [value for value in children.values() if isinstance(value, Mapping)]
    for key in unreadable_keys:
        raise UserError(f"The class names under {key!r} in the model's file can't be read. Set model.classes.")
    return None


def parse_class_names(names: Any) -> list[str] | None:
    """Return the names in a list, a tensor, a mapping with indices or the JSON of one, or else None."""
    try:
        names = json.loads(names) if isinstance(names, str) else names.tolist() if isinstance(names, Tensor) else names
        names = _sort_names_by_index(names) if isinstance(names, Mapping) else names
        if isinstance(names, list | tuple) and not any(map(_is_unreadable, names)):
            names = [name.decode() if isinstance(name, bytes) else name for name in names]
            return [str(name) for name in names] if all(isinstance(name, str | int | float) for name in names) else None
    except ValueError, TypeError, IndexError:
        pass
    return None


def _is_unreadable(value: Any) -> bool:
    """Return whether `value` is or lists an unknown object, a set, or an OmegaConf interpolation."""
    values = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, InertObject | set) or (isinstance(item, str) and "${" in item) for item in values)


def read_classes(classes: Sequence[str] | str | Path) -> list[str]:
    """Return the class names in the model's order, from a list, a JSON file, or a text file with one name per line."""
    if not isinstance(classes, str | Path):
        return [str(name) for name in classes]
    path = Path(classes).expanduser()
    if path.suffix.lower() == ".json":
        content = read_json(path)
        names = extract_class_names(content) if isinstance(content, Mapping) else None
        names = names or extract_class_names({"classes": content})
        require(names, f"{path} must hold a list of class names, or a mapping between names and indices.")
        return names or []
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    require(lines, f"{path} lists no class.")
    return _strip_indices(lines, path)


def _sort_names_by_index(mapping: Mapping[Any, Any]) -> list[Any]:
    """Return the names in a mapping from names to indices, or from indices to names, in index order.

    Names can be numbers too, so the indices are the side that counts from 0, or else the side that counts from 1.
    """
    keys = list(mapping)
    values = list(mapping.values())
    orientations = [(values, keys), (keys, values)]
    if not all(isinstance(value, int) for value in values):
        orientations.reverse()
    candidates = [(indices, names) for side, names in orientations if (indices := _parse_distinct_integers(side))]
    if not candidates:
        raise ValueError("neither the keys nor the values are indices")
    indices, names = min(candidates, key=lambda pair: min(pair[0]) if _is_index_range(pair[0]) else 2)
    return [name for _, name in sorted(zip(indices, names, strict=True))]


def _parse_distinct_integers(values: Sequence[Any]) -> list[int] | None:
    """Return `values` as integers if they are distinct integers, given as numbers or as text. Otherwise return None."""
    matches = [re.fullmatch(r"(-?\d+)(\.0*)?", str(value).strip()) for value in values]
    numbers = [int(match[1]) for match in matches if match]
    return numbers if len(set(numbers)) == len(values) else None


def _is_index_range(numbers: Iterable[int]) -> bool:
    """Return whether `numbers` are a permutation of 0, 1, 2, ... or of 1, 2, 3, ..."""
    ordered = sorted(numbers)
    return ordered[0] in (0, 1) and ordered == list(range(ordered[0], ordered[0] + len(ordered)))


def _strip_indices(lines: list[str], path: Path) -> list[str]:
    """Return the names in `lines`, whose leading numbers may be indices ("1 Gull") or part of a name ("10 euro")."""
    rows = [(int(match[1]), match[2], match[3]) for line in lines if (match := NUMBERED_LINE.fullmatch(line))]
    if len(rows) < len(lines):
        return lines
    numbers = [number for number, _, _ in rows]
    # Repeated names need their numbers, as in "1 star", "2 stars".
    distinct_name_count = len({name.casefold().removesuffix("s") for _, _, name in rows})
    if distinct_name_count < MIN_DISTINCT_NAME_FRACTION * len(rows) or len(set(numbers)) < len(rows):
        return lines
    # A tab marks an index column. In CUB's classes.txt, or a subset of it, each name has a second number as a prefix.
    is_index_column = all("\t" in separator or re.match(r"\d{3}\.\D", name) for _, separator, name in rows)
    if is_index_column or _is_index_range(numbers):
        return [name for _, _, name in sorted(rows)]
    log_message(
        f"The numbers in {path} don't count up from 0 or 1, so they are read as part of the names, such as "
        f"{lines[0]!r}. If they are indices, set model.classes to a JSON file that maps them to names."
    )
    return lines
