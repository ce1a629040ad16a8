"""Convert labels of any supported type to class names and indices."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from cfxlab.data.base import MAX_CLASSES, Dataset, Sample
from cfxlab.data.images.arrays import is_array, to_numpy
from cfxlab.data.names import match_names, normalize_name
from cfxlab.errors import UserError, format_suggestion, require
from cfxlab.utils.console import log_message

MAX_CASE_SENSITIVE_LENGTH = 2  # case may distinguish such short labels, as in handwriting datasets

type Label = int | str  # a class index or a class name
type Labels = Label | frozenset[Label] | tuple[Label, ...] | None  # of one image; a tuple may be one-hot or multi-hot


def normalize_labels(value: Any, subject: str) -> Labels:
    """Convert one image's labels from Python, NumPy or torch values. NaN is no label. `subject` names the image."""
    if is_array(value):
        value = to_numpy(value)
        require(
            value.squeeze().ndim < 2,
            f"The label of {subject} has shape {list(value.shape)}, but must be a scalar or a vector.",
        )
        value = value.squeeze().tolist()
    if isinstance(value, list | tuple | set | frozenset):
        members = [normalize_labels(member, subject) for member in value]
        scalars = [member for member in members if isinstance(member, int | str)]
        if len(scalars) != len(members):
            raise UserError(f"The labels of {subject} are {value!r:.60}, but must be names or integers.")
        return frozenset(scalars) if isinstance(value, set | frozenset) else tuple(scalars)
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if value is None or str(value) in ("nan", "<NA>"):  # pandas marks a missing label with either
        return None
    is_integer = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    require(is_integer, f"The label of {subject} is {value!r:.60}, but must be a name or an integer.")
    return int(value)


def set_labels(samples: Sequence[Sample], labels: Sequence[Labels], classes: Sequence[str] | None) -> list[str]:
    """Set each sample's `label`, or its `labels` in a multi-label dataset, and return the class names.

    Args:
        samples: The samples to modify.
        labels: The labels of each sample.
        classes: The class names. If None, integers are indices, and names are sorted: by value if all are numeric,
            or else as torchvision's ImageFolder sorts them.
    """
    labels, indicator_length = _decode_indicator_rows(labels)
    counts = Counter(member for value in labels for member in _get_members(value))
    indices: dict[Label, int]
    if counts.keys() == {-1, 1}:
        names = normalize_class_names(classes or ["-1", "1"])
        indices = {-1: 0, 1: 1}
        require(len(names) == 2, f"The labels are -1 and 1, but dataset.classes has {len(names)} names.")
    else:
        counts.pop(-1, None)  # the conventional label of an unlabeled image
        names = _infer_class_names(counts, indicator_length) if classes is None else normalize_class_names(classes)
        indices = _map_to_indices(list(counts), names)
    is_multi_label = any(isinstance(value, frozenset | tuple) for value in labels)
    for sample, value in zip(samples, labels, strict=True):
        class_indices = [indices[member] for member in _get_members(value) if member in indices]
        sample.label = class_indices[0] if class_indices and not is_multi_label else None
        sample.labels = frozenset(class_indices) if is_multi_label and value is not None else None
        sample.uncertain_labels = frozenset()
    return names


def apply_class_names(dataset: Dataset, classes: Sequence[str] | None) -> Dataset:
    """Reorder the classes of `dataset` as in `classes`, or rename them if no name matches, and return it."""
    if classes is None:
        return dataset
    names = normalize_class_names(classes)
    new_indices = match_names(dataset.classes, names)
    if len(names) != len(dataset.classes) or any(index is not None for index in new_indices):

        def remap_label(label: int) -> int:
            if (index := new_indices[label]) is None:
                raise _create_unknown_label_error(dataset.classes[label], names)
            return index

        for sample in dataset.samples:
            sample.label = None if sample.label is None else remap_label(sample.label)
            sample.labels = None if sample.labels is None else frozenset(map(remap_label, sample.labels))
            sample.uncertain_labels = frozenset(map(remap_label, sample.uncertain_labels))
    dataset.classes = names
    return dataset


def normalize_class_names(classes: Iterable[Any]) -> list[str]:
    """Convert `classes` to strings. Use the first of a tuple of synonyms, as torchvision's ImageNet has."""
    require(
        not isinstance(classes, str | set | dict),
        f"dataset.classes must be a list of names, in the model's order, but is a {type(classes).__name__}.",
    )
    return [unicodedata.normalize("NFC", str(name[0] if isinstance(name, tuple) else name)) for name in classes]


def is_integer_label(label: Label) -> bool:
    """Return whether `label` is an integer, or the text of one."""
    return re.fullmatch(r"-?\d{1,18}", str(label)) is not None


def _get_members(value: Labels) -> Iterable[Label]:
    return () if value is None else value if isinstance(value, frozenset | tuple) else (value,)


def _decode_indicator_rows(labels: Sequence[Labels]) -> tuple[Sequence[Labels], int]:
    """Return `labels` with one-hot or multi-hot rows as class indices, and the rows' length, or 0 if there are none."""
    rows = [value for value in labels if isinstance(value, tuple)]
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 2 or not all({0, 1} >= set(row) for row in rows):
        return labels, 0
    is_one_hot = all(row.count(1) == 1 for row in rows)

    def decode_row(row: tuple[Label, ...]) -> Labels:
        return row.index(1) if is_one_hot else frozenset(index for index, flag in enumerate(row) if flag)

    return [decode_row(value) if isinstance(value, tuple) else value for value in labels], len(rows[0])


def _infer_class_names(counts: Counter[Label], min_class_count: int) -> list[str]:
    if all(isinstance(label, int) and 0 <= label < MAX_CLASSES for label in counts):
        return [str(index) for index in range(max([min_class_count, *(int(label) + 1 for label in counts)]))]
    if all(map(is_integer_label, counts)):
        return sorted({str(label) for label in counts}, key=lambda name: (int(name), name))
    spellings = defaultdict(list)
    for label, _ in counts.most_common():
        name = str(label)
        spellings[normalize_name(name) if len(name) > MAX_CASE_SENSITIVE_LENGTH else name].append(name)
    if merged := next((group for group in spellings.values() if len(group) > 1), None):
        log_message(
            f"Labels such as {merged[0]!r} and {merged[1]!r} count as one. List both in dataset.classes if they differ."
        )
    return sorted(group[0] for group in spellings.values())


def _map_to_indices(labels: list[Label], names: list[str]) -> dict[Label, int]:
    """Return each label's class index. Integers are indices, and so are numeric strings unless all match a name."""
    require(len(names) <= MAX_CLASSES, f"{len(names):,} classes are over the limit of {MAX_CLASSES:,}.")

    def is_valid_index(label: Label) -> bool:
        return is_integer_label(label) and 0 <= int(label) < len(names)

    matches = match_names([str(label) for label in labels], names)
    if all(map(is_valid_index, labels)) and (None in matches or all(isinstance(label, int) for label in labels)):
        return {label: int(label) for label in labels}
    if None in matches:
        unmatched = [label for label, index in zip(labels, matches, strict=True) if index is None]
        invalid = [label for label in unmatched if not is_valid_index(label)]
        raise _create_unknown_label_error((invalid or unmatched)[0], names)
    return {label: index for label, index in zip(labels, matches, strict=True) if index is not None}


def _create_unknown_label_error(label: Label, names: list[str]) -> UserError:
    hint = " Indices start at 0." if is_integer_label(label) else format_suggestion(str(label), names)
    return UserError(f"The label {label!r} is none of the {len(names)} classes. Check dataset.classes.{hint}")
