"""`as_dataset`, which converts any supported Python data source to a `Dataset`."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torchvision.datasets import DatasetFolder

from cfxlab.data.base import Dataset, Parts
from cfxlab.data.datasets.hugging_face import is_hugging_face, list_hugging_face
from cfxlab.data.datasets.image_directory import apply_settings, load_image_directory
from cfxlab.data.datasets.indexed import Entry, Listing, create_indexed_dataset
from cfxlab.data.datasets.items import annotate_entry, get_absolute_path, list_items, list_torch_dataset
from cfxlab.data.images.arrays import CHANNEL_COUNTS, is_array
from cfxlab.data.labels.attributes import ANNOTATION_HINT, COLUMN_KEYS, annotate_from_values
from cfxlab.data.labels.encoding import Labels, apply_class_names, normalize_class_names, normalize_labels, set_labels
from cfxlab.data.paths import has_image_suffix
from cfxlab.data.settings import FolderSettings
from cfxlab.data.splits import assign_split_roles, parse_split_name
from cfxlab.errors import UserError, format_suggestion, require


def as_dataset(source: Any, *, labels: Iterable[Any] | None = None, **keys: Any) -> Dataset:
    """Convert `source` to a dataset that is not yet prepared. The source is never modified. It may be:

    - The path of a directory with one subdirectory per class, or of a CSV file of paths and labels.
    - A cfxlab `Dataset`, a torchvision `ImageFolder`, any map-style torch dataset, or a Hugging Face `Dataset`.
    - A list of paths, PIL images, arrays or tensors, or of (image, label) pairs, or an array of images.
    - A mapping from split names to such objects, such as a Hugging Face `DatasetDict`.

    Args:
        source: The data.
        labels: One label per image, which replaces the source's own labels.
        **keys: Fields of `FolderSettings`, including `classes`, the class names in the model's order. A key whose
            value is None is ignored. Unless `source` is a path, `group_column` may be one value per image, and
            `attribute_columns` a mapping or a DataFrame of such columns.
    """
    known_keys = [field.name for field in fields(FolderSettings) if field.name != "root"]
    for key in keys:
        require(key in known_keys, f"There is no dataset key {key!r}.{format_suggestion(key, known_keys)}")
    keys = {key: value for key, value in keys.items() if value is not None}
    if "classes" in keys:
        keys["classes"] = normalize_class_names(keys["classes"])
    if isinstance(source, str | os.PathLike):
        require(labels is None, f"labels= is for a list or a dataset object, but the source is the path {source}.")
        return load_image_directory(os.fspath(source), **keys)
    if isinstance(source, Dataset) and not keys and labels is None:
        return source
    groups = None if isinstance(keys.get("group_column"), str | int | None) else keys.pop("group_column")
    attributes = keys.pop("attribute_columns") if hasattr(keys.get("attribute_columns"), "items") else None
    if isinstance(source, Dataset):
        dataset = _copy_with_overrides(source, labels, keys)
        annotate_from_values(dataset.samples, groups, attributes)
        return dataset
    for key in ("image_folder", "split_column", "label_separator"):
        require(
            key not in keys, f"{key}={keys.get(key)!r} is for a CSV file, but the data is a {type(source).__name__}."
        )
    settings = FolderSettings(**keys)
    read_settings = settings if labels is None else replace(settings, label_column="none")
    if isinstance(source, Mapping):
        listing = _list_splits(source, read_settings)
    else:
        listing = _list_source(source, None, read_settings)
    if labels is not None:
        listing.classes = None
        for entry, value in zip(listing.entries, _normalize_label_list(labels, len(listing.entries)), strict=True):
            entry.labels = value
    annotate_from_values(listing.entries, groups, attributes)
    return apply_settings(create_indexed_dataset(listing, settings.classes), settings)


def _copy_with_overrides(source: Dataset, labels: Iterable[Any] | None, keys: dict[str, Any]) -> Dataset:
    """Return a copy of `source` in which `labels` and `keys` replace its own."""
    for key in keys.keys() & COLUMN_KEYS:
        raise UserError(f"{key}={keys[key]!r} names a column, but a cfxlab Dataset has none. {ANNOTATION_HINT}")
    dataset = source.copy()
    source_keys = {key: getattr(source, key) for key in ("test_share", "fit_tolerance", "white_level", "black_level")}
    settings = FolderSettings(**source_keys | keys)
    if labels is None:
        apply_class_names(dataset, settings.classes)
    else:
        label_list = _normalize_label_list(labels, len(dataset.samples))
        dataset.classes = set_labels(dataset.samples, label_list, settings.classes)
    if settings.groups and dataset.parts and not settings.keypoints:
        dataset.parts = Parts.named(dataset.parts.keypoints, settings.groups)
    return apply_settings(dataset, settings)


def _normalize_label_list(labels: Iterable[Any], image_count: int) -> list[Labels]:
    require(
        not isinstance(labels, str | Mapping),
        f"labels= must be a list with one entry for each image, but is a {type(labels).__name__}.",
    )
    values = [normalize_labels(value, f"image {index}") for index, value in enumerate(labels)]
    require(len(values) == image_count, f"There are {image_count:,} images but {len(values):,} labels.")
    return values


def _list_splits(splits: Mapping[Any, Any], settings: FolderSettings) -> Listing:
    parsed_names = {name: parse_split_name(str(name)) or "" for name in splits}
    unknown = [name for name, parsed_name in parsed_names.items() if not parsed_name]
    require(
        not unknown or (len(splits) == 1 and is_hugging_face(splits[unknown[0]])),
        f"{unknown[:3]} are none of train, val and test. Pass only those splits, as in {{'train': a, 'test': b}}.",
    )
    roles = assign_split_roles(parsed_names.values())
    listings = {str(name): _list_source(source, None, settings) for name, source in splits.items()}
    for parsed_name, listing in zip(parsed_names.values(), listings.values(), strict=True):
        for entry in listing.entries:
            entry.split = roles[parsed_name]
    return _merge_listings(listings)


def _list_source(source: Any, indices: Sequence[int] | None, settings: FolderSettings) -> Listing:
    """List the items of `source` at `indices`, or all of them if it is None. No other item is read."""
    source = _make_indexable(source)
    indices = range(len(source)) if indices is None else indices
    if is_hugging_face(source):
        return list_hugging_face(source, indices, settings)
    if isinstance(source, list) or is_array(source):
        return list_items(source, indices, settings)
    # A subclass that overrides `__getitem__` may do anything, so it is read item by item.
    if type(source).__getitem__ is Subset.__getitem__:
        parent_indices = [int(source.indices[index]) % len(source.dataset) for index in indices]
        return _list_source(source.dataset, parent_indices, settings)
    if type(source).__getitem__ is ConcatDataset.__getitem__:
        return _list_concatenation(source, indices, settings)
    files = source.samples if isinstance(source, DatasetFolder) else []
    if files and len(files) == len(source) and all(has_image_suffix(str(file[0])) for file in files):
        annotate_entry(Entry(None, ""), files[0], settings)  # rejects the name of a column
        rows = (files[index] for index in indices)
        entries = [Entry(None, get_absolute_path(row[0]), normalize_labels(row[1], str(row[0]))) for row in rows]
        return Listing(entries, normalize_class_names(source.classes))
    return list_torch_dataset(source, indices, settings)


def _make_indexable(source: Any) -> Any:
    """Return `source` as an object with `__len__` and `__getitem__`."""
    type_name = type(source).__name__
    require(not isinstance(source, DataLoader), "Pass the DataLoader's dataset, not the loader.")
    require(not hasattr(source, "iterrows"), "Pass a DataFrame's columns, as in frame['path'], labels=frame['label'].")
    require(
        not isinstance(source, IterableDataset) and not (is_hugging_face(source) and not hasattr(source, "__len__")),
        f"The {type_name} is a stream, but cfxlab needs random access. Pass a list of some of its items.",
    )
    require(
        not isinstance(source, str | os.PathLike | Dataset),
        f"A split must be a list, or a torch or Hugging Face dataset, but is a {type_name}.",
    )
    if is_array(source) and len(source.shape) > 1:
        shape = list(source.shape)
        require(
            len(shape) == 4 or (len(shape) == 3 and shape[0] not in CHANNEL_COUNTS and shape[2] not in CHANNEL_COUNTS),
            f"An array of shape {shape} may be one image. Pass a list of images, or an array [n, h, w, c].",
        )
        return source
    is_indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if is_indexable and not (isinstance(source, list | tuple) or is_array(source)):
        return source
    require(isinstance(source, Iterable), f"This {type_name} is not a dataset. Pass a directory, a CSV file or a list.")
    return sorted(source, key=str) if isinstance(source, set | frozenset) else list(source)


def _list_concatenation(source: Any, indices: Sequence[int], settings: FolderSettings) -> Listing:
    offsets = [0, *source.cumulative_sizes]
    dataset_indices = [bisect_right(offsets, index) - 1 for index in indices]
    item_indices = defaultdict(list)
    for dataset_index, index in zip(dataset_indices, indices, strict=True):
        item_indices[dataset_index].append(index - offsets[dataset_index])
    listings = {
        dataset_index: _list_source(source.datasets[dataset_index], item_indices[dataset_index], settings)
        for dataset_index in sorted(item_indices)
    }
    classes = _merge_listings({str(dataset_index): listing for dataset_index, listing in listings.items()}).classes
    iterators = {dataset_index: iter(listing.entries) for dataset_index, listing in listings.items()}
    return Listing([next(iterators[dataset_index]) for dataset_index in dataset_indices], classes)


def _merge_listings(listings: Mapping[str, Listing]) -> Listing:
    """Concatenate `listings`, and prefix each entry's id with its listing's key. Merge differing classes by name."""
    class_lists = {tuple(listing.classes) for listing in listings.values() if listing.classes}
    classes_differ = len(class_lists) > 1
    if classes_differ:
        classes = sorted({name for names in class_lists for name in names})
    else:
        classes = list(next(iter(class_lists), ()))
    for prefix, listing in listings.items():
        require(
            not classes_differ or listing.classes, f"Part {prefix} has no class names, and those of the others differ."
        )
        for entry in listing.entries:
            entry.id = entry.id and f"{prefix}/{entry.id}"
            if classes_differ:
                entry.labels = _convert_to_names(entry.labels, listing.classes or [])
    return Listing([entry for listing in listings.values() for entry in listing.entries], classes or None)


def _convert_to_names(labels: Any, names: list[str]) -> Labels:
    """Replace class indices in `labels` with their `names`."""
    if isinstance(labels, tuple | frozenset):
        is_multi_hot = isinstance(labels, tuple) and len(labels) == len(names) and set(labels) <= {0, 1}
        members = [index for index, flag in enumerate(labels) if flag] if is_multi_hot else labels
        return frozenset(str(_convert_to_names(member, names)) for member in members)
    return names[labels] if isinstance(labels, int) and 0 <= labels < len(names) else labels
