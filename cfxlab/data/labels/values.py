"""Parse the label cells of a CSV file: single labels, lists of labels, or indicator columns of 0 and 1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from types import MappingProxyType

from cfxlab.data.labels.encoding import Labels
from cfxlab.errors import require
from cfxlab.utils.console import log_message

MISSING_LABELS = ("", "na", "n/a", "#n/a", "nan", "null")  # "none" and "-" may be classes
TRUE_INDICATORS = ("1", "true", "t", "yes", "y", "x")
FALSE_INDICATORS = ("0", "false", "f", "no", "n", *MISSING_LABELS)
NON_CLASS_PATTERN = re.compile(r"-?\d*\.\d{3,}|#[A-Z/0]+[!?]")  # a measurement, or a spreadsheet's error value
SEPARATOR_NAMES = MappingProxyType({"space": " ", "comma": ",", "semicolon": ";", "bar": "|"})


def normalize_cell(cell: str) -> str:
    """Return `cell` NFC-normalized, with single spaces, and with `3.0` as `3`."""
    text = " ".join(unicodedata.normalize("NFC", cell).split())
    numeric_text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", numeric_text):  # as numpy.savetxt writes integers
        numeric_text = str(float(numeric_text))
    match = re.fullmatch(r"\+?(-?\d+)(\.0*|,0+)?", numeric_text)
    return match[1] if match else text


def parse_indicators(cells: Sequence[str], *, allow_uncertain: bool = False) -> list[int] | None:
    """Parse a column of 0 and 1, of -1 and 1, or of boolean words to 0 and 1. Return None for any other column.

    If `allow_uncertain`, -1 is a third value, and is returned unchanged.
    """
    texts = {cell: normalize_cell(cell).casefold() for cell in set(cells)}
    flags = dict.fromkeys(TRUE_INDICATORS, 1) | dict.fromkeys(FALSE_INDICATORS, 0)
    if allow_uncertain or "0" not in texts.values():
        flags["-1"] = -1 if allow_uncertain else 0
    return [flags[texts[cell]] for cell in cells] if flags.keys() >= set(texts.values()) else None


def has_only_flags(cells: Sequence[str]) -> bool:
    """Return whether every cell is 1, 0, -1 or empty."""
    return {"1", "0", "-1", ""} >= set(map(normalize_cell, set(cells)))


def has_uncertain_values(columns: Sequence[Sequence[str]]) -> bool:
    """Return whether indicator `columns` use -1 as a third state beside 1 and 0, rather than instead of 0."""
    values = [set(map(normalize_cell, set(cells))) for cells in columns]
    return any("0" in texts for texts in values) and any("-1" in texts and texts & {"0", ""} for texts in values)


def parse_labels(
    cells: Sequence[str], location: str, *, is_plural: bool, separator: str | None, classes: Collection[str]
) -> list[Labels]:
    """Return each cell's label, or its set of labels if the column is multi-label.

    Args:
        cells: The column's cells.
        location: The column and file, for messages.
        is_plural: Whether the heading is a plural, such as "tags".
        separator: The value of `dataset.label_separator`. None infers it.
        classes: The value of `dataset.classes`, or an empty collection.
    """
    texts = {cell: normalize_cell(cell) for cell in set(cells)}
    texts = {
        cell: "" if text.casefold() in MISSING_LABELS and text not in classes else text for cell, text in texts.items()
    }
    distinct = set(texts.values()) - {""}
    has_lists = bool(distinct) and all(re.fullmatch(r"\[.*\]|\{.*\}", text) for text in distinct)  # as pandas writes
    if has_lists and separator != "none":
        texts = {cell: _convert_list_to_lines(text) for cell, text in texts.items()}
        separator = "\n"
        vectors = {cell: _split_cell(text, separator) for cell, text in texts.items() if text}
        lengths = {len(vector) for vector in vectors.values()}
        if len(lengths) == 1 and lengths != {1} and all({"0", "1"} >= set(vector) for vector in vectors.values()):
            return [tuple(map(int, vectors[cell])) if cell in vectors else None for cell in cells]  # multi-hot
    elif separator is None and not distinct <= set(classes):
        separator = _infer_separator(distinct, location, is_plural=is_plural)
        if separator:
            log_message(
                f"{location} has several labels per image, split at {separator!r}. "
                "If not, set dataset.label_separator=none."
            )
    labels: dict[str, Labels]
    if separator in (None, "", "none"):
        invalid = next((text for text in sorted(distinct) if NON_CLASS_PATTERN.fullmatch(text)), None)
        require(
            not invalid or invalid in classes,
            f"{location} contains {invalid}, which is not a class. Correct it, or set dataset.label_column.",
        )
        labels = {cell: text or None for cell, text in texts.items()}
    else:
        separator = SEPARATOR_NAMES.get(str(separator), str(separator))
        # In a comma-separated list, "1,0" is two labels, not a number with a decimal comma.
        texts = {cell: cell if separator == "," and text.isdigit() else text for cell, text in texts.items()}
        labels = {cell: frozenset(_split_cell(text, separator)) for cell, text in texts.items()}
    return [labels[cell] for cell in cells]


def _convert_list_to_lines(text: str) -> str:
    """Rewrite `['a', 'b c']`, `[a, b c]` or `[1 2]` with one element per line."""
    quoted = [single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", text)]
    return "\n".join(quoted or text[1:-1].split(None if re.fullmatch(r"[\d ]*", text[1:-1]) else ","))


def _split_cell(text: str, separator: str) -> list[str]:
    return [normalize_cell(token) for token in text.split(separator) if token.strip()]


def _infer_separator(texts: set[str], location: str, *, is_plural: bool) -> str | None:
    """Infer the label separator from the distinct cells `texts`. Commas and spaces also occur within single names."""
    for separator in "|;, ":
        cells = [_split_cell(text, separator) for text in sorted(texts)]
        compound = [tokens for tokens in cells if len(tokens) > 1]
        if not compound:
            continue
        token_counts = Counter(token for tokens in cells for token in set(tokens))
        decomposable = [tokens for tokens in compound if texts >= set(tokens)]  # each token is also a whole cell
        mostly_decomposable = 2 * len(decomposable) >= len(compound)
        has_combinations = mostly_decomposable or len(token_counts) < len(cells)
        if separator == " ":
            is_nested = any(" ".join(part) in texts for tokens in compound for part in (tokens[1:], tokens[:-1]))
            is_certain = (is_plural and has_combinations) or all(map(str.isdigit, token_counts))
            is_possible = mostly_decomposable or (is_plural and is_nested)
        else:
            is_certain = separator != "," or is_plural or has_combinations
            is_possible = max(token_counts.values()) > 1
        if is_certain:
            return separator
        name = next(name for name, character in SEPARATOR_NAMES.items() if character == separator)
        require(
            not is_possible,
            f"{location}: {separator.join((decomposable or compound)[0])!r} may be one label or several. "
            f"Set dataset.label_separator=none or {name}.",
        )
    return None
