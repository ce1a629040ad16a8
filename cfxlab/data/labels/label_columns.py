"""Select the label columns of a table, and read each row's labels from them."""

import re
from collections.abc import Sequence

from cfxlab.data.labels.attributes import find_annotation_columns
from cfxlab.data.labels.columns import (
    IMAGE_HEADING,
    LABEL_HEADING,
    Columns,
    normalize_heading,
)
from cfxlab.data.labels.encoding import Labels, is_integer_label, normalize_class_names
from cfxlab.data.labels.values import (
    has_only_flags,
    has_uncertain_values,
    normalize_cell,
    parse_indicators,
    parse_labels,
)
from cfxlab.data.settings import FolderSettings
from cfxlab.errors import UserError, require
from cfxlab.utils.console import log_message

PLURAL_HEADING = re.compile(r"(labels|classes|categories|tags|targets|ids)$")


def read_labels(
    columns: Columns, settings: FolderSettings, split_index: int | None
) -> tuple[list[Labels], list[str] | None, dict[int, frozenset[int]]]:
    """Return each row's labels, the class names in order if the file defines one, and the uncertain labels by row."""
    requested = settings.label_column
    class_order = None
    if requested is None:
        group_index, attribute_indices = find_annotation_columns(columns, settings)
        indices, class_order = _infer_label_columns(columns, {split_index, group_index, *attribute_indices})
    elif isinstance(requested, str | int):
        indices = [] if requested == "none" else [columns.find_index("label_column", requested)]
    else:
        indices = [columns.find_index("label_column", name) for name in requested]
    if not indices:
        if requested is None:
            log_message(f"{columns.path} has no column of labels, so its images are unlabeled.")
        return [None] * len(columns.locations), None, {}
    is_single = isinstance(requested, str | int | None) and len(indices) == 1
    has_uncertain = not is_single and has_uncertain_values([columns.cells[index] for index in indices])
    if len(indices) > 1 or has_uncertain:
        return _read_indicator_columns(columns, indices, has_uncertain=has_uncertain)
    declared_classes = columns.class_names.get(columns.headings[indices[0]])
    labels = parse_labels(
        columns.cells[indices[0]],
        f"Column {columns.format_names(indices)} of {columns.path}",
        is_plural=PLURAL_HEADING.search(normalize_heading(columns.headings[indices[0]])) is not None,
        separator=settings.label_separator,
        classes=declared_classes or normalize_class_names(settings.classes if settings.classes is not None else []),
    )
    return labels, declared_classes or (None if isinstance(labels[0], frozenset) else class_order), {}


def _read_indicator_columns(
    columns: Columns, indices: list[int], *, has_uncertain: bool
) -> tuple[list[Labels], list[str], dict[int, frozenset[int]]]:
    """Return the result of `read_labels` for one column per class. If `has_uncertain`, -1 means uncertain."""
    problem = _describe_non_indicator(columns, indices)
    require(not problem, f"{columns.path} has one column per label (dataset.label_column).{problem}")
    class_names = [columns.headings[index] or str(label) for label, index in enumerate(indices)]
    flag_columns = [parse_indicators(columns.cells[index], allow_uncertain=has_uncertain) or [] for index in indices]
    rows = zip(*flag_columns, strict=True)
    if not has_uncertain:
        return list(rows), class_names, {}
    labels: list[Labels] = []
    uncertain_labels = {}
    for row, flags in enumerate(rows):
        labels.append(frozenset(label for label, flag in enumerate(flags) if flag == 1))
        if -1 in flags:
            uncertain_labels[row] = frozenset(label for label, flag in enumerate(flags) if flag == -1)
    log_message(f"In {columns.path}, -1 marks a label as uncertain in {len(uncertain_labels):,} rows.")
    return labels, class_names, uncertain_labels


def _describe_non_indicator(columns: Columns, indices: list[int]) -> str:
    """Return a message suffix that names the first cell in these columns that is not 0, 1 or -1, or "" if all are."""
    for index in indices:
        cells = columns.cells[index]
        if not parse_indicators(cells, allow_uncertain=True):
            row = next(row for row, cell in enumerate(cells) if not parse_indicators([cell]))
            position = columns.locations[row].removeprefix(f"{columns.path}, ")
            return f" In column {columns.format_names([index])}, {position} has {cells[row]!r}, not 0 or 1."
    return ""


def find_label_headings(headings: Sequence[str]) -> list[int]:
    """Return the indices of the `headings` that name labels. A `y` is a coordinate if another one ends in `x`."""
    has_x = any(re.search(r"\bx\W*$", heading, re.IGNORECASE) for heading in headings if "-" not in heading)
    names = list(map(normalize_heading, headings))
    return [index for index, name in enumerate(names) if LABEL_HEADING.fullmatch(name) and not (name == "y" and has_x)]


def _infer_label_columns(columns: Columns, excluded: set[int | None]) -> tuple[list[int], list[str] | None]:
    """Return the label column or the indicator columns, and the class order if a column of integers defines it."""
    headings = list(map(normalize_heading, columns.headings))
    remaining = [
        index
        for index, cells in enumerate(columns.cells)
        if index != columns.image_index and index not in excluded and any(cells)
    ]
    recognized = [index for index in find_label_headings(columns.headings) if index in remaining]
    if any(headings):  # a column without a heading is the index that pandas writes
        remaining = [
            index
            for index in remaining
            if not IMAGE_HEADING.fullmatch(headings[index]) and headings[index] != "unnamed0"
        ]
    candidates = recognized or remaining
    if not recognized and "nofinding" in headings:  # CheXpert: the patient's attributes, and then the observations
        start = headings.index("nofinding")
        observations = [index for index in range(start, len(headings)) if headings[index] and index not in excluded]
        is_first = not any(has_only_flags(columns.cells[index]) for index in remaining if index < start)
        if is_first and len(observations) > 1:
            return observations, None
    if len(candidates) > 1 and not recognized and not _describe_non_indicator(columns, candidates):
        return candidates, None
    if len(candidates) == 2:  # possibly a column of class indices and a column of class names
        raw_pairs = set(zip(*(columns.cells[index] for index in candidates), strict=True))
        pairs = {(normalize_cell(first), normalize_cell(second)) for first, second in raw_pairs}
        for id_side, name_side in ((0, 1), (1, 0)):
            names = {pair[id_side]: pair[name_side] for pair in pairs if any(pair)}
            is_one_to_one = len(set(names.values())) == len(names) == len(pairs - {("", "")})
            has_repeats = len(names) < len(columns.locations)
            if is_one_to_one and all(map(is_integer_label, names)) and (recognized or has_repeats):
                return [candidates[name_side]], [names[class_id] for class_id in sorted(names, key=int)]
    if len(exact_matches := [index for index in candidates if headings[index] in ("label", "labels")]) == 1:
        return exact_matches, None
    if len(candidates) > 1:
        raise UserError(
            f"The labels of {columns.path} may be in any of the columns {columns.format_names(candidates)}. "
            "Set dataset.label_column to one, or to a list of columns of 0 and 1."
            f"{_describe_non_indicator(columns, candidates)}"
        )
    if candidates and not recognized and any(headings):
        log_message(
            f"The labels are taken from column {columns.format_names(candidates)} of {columns.path} "
            "(dataset.label_column)."
        )
    return candidates, None
