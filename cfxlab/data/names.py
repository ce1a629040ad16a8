"""Format, normalize and match the names of classes and parts."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from cfxlab.data.synsets import replace_synset_id


def format_class_name(name: str) -> str:
    """Format a class name for display: `030.Fish_Crow` becomes `Fish Crow`.

    Only a CUB-style catalog number is dropped. `10 euro`, `1.5 litre` and `2.Liga` keep their numbers.
    A WordNet id such as `n02971356` becomes its name, `carton`.
    """
    name = replace_synset_id(name)
    return re.sub(r"_+", " ", re.sub(r"^(\d{3}|0\d{3,})\.(?=[^\d\s])", "", name)).strip() or name


def format_class_names(names: Sequence[str]) -> list[str]:
    """Apply `format_class_name` to each of `names`, except to those that would collide."""
    formatted_names = [format_class_name(name) for name in names]
    counts = Counter(formatted_names)
    return [
        formatted if counts[formatted] == 1 else name for name, formatted in zip(names, formatted_names, strict=True)
    ]


def normalize_name(name: str) -> str:
    """Return `name` case-folded and NFC-normalized, with underscores and runs of whitespace as single spaces."""
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().replace("_", " ").split()) or str(name)


def normalize_unnumbered_name(name: str) -> str:
    """Normalize `name` without a prefix such as `001.`. Results can collide, which `find_matching_names` handles."""
    return normalize_name(re.sub(r"^\d+\.(?=[^\d\s])", "", str(name)))


def find_matching_names(requested: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match `requested`. More than one index means that it is ambiguous.

    The strictest comparison with any match decides: the exact name, the normalized name, and then the text after a
    numeric prefix that is equal or that only one of the two has. So `2.Liga` never matches `1.Liga`.
    """
    if matches := [index for index, name in enumerate(names) if name == requested]:
        return matches
    requested = normalize_name(requested)
    normalized_names = [normalize_name(name) for name in names]
    if matches := [index for index, name in enumerate(normalized_names) if name == requested]:
        return matches
    requested_number, requested_text = _split_numeric_prefix(requested)
    return [
        index
        for index, (number, text) in enumerate(map(_split_numeric_prefix, normalized_names))
        if text == requested_text and (requested_number is None or number in (None, requested_number))
    ]


def match_names(requested: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each `requested` name, or None if it has no match or is ambiguous."""
    indices_by_text = defaultdict(list)  # only names with the same text can match, which avoids most comparisons
    for index, name in enumerate(names):
        indices_by_text[_split_numeric_prefix(normalize_name(name))[1]].append(index)
    indices: list[int | None] = []
    for name in requested:
        candidates = indices_by_text[_split_numeric_prefix(normalize_name(name))[1]]
        matches = [candidates[index] for index in find_matching_names(name, [names[index] for index in candidates])]
        # A duplicated name, such as ImageNet's "crane", resolves to its last occurrence.
        indices.append(matches[-1] if len({names[index] for index in matches}) == 1 else None)
    return indices


def _split_numeric_prefix(name: str) -> tuple[int | None, str]:
    """Split `007.gull` into (7, "gull"), and `gull` into (None, "gull")."""
    match = re.fullmatch(r"(\d{1,9})(?:\. ?| )(\D.*)", name)
    return (int(match[1]), match[2]) if match else (None, name)
