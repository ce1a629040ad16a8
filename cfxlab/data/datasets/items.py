"""List the items of a Python list or a map-style torch dataset, with the dataset's transforms disabled."""

import copy
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cfxlab.data.datasets.indexed import Entry, ImageReader, Listing
from cfxlab.data.images.io import FORMATS
from cfxlab.data.labels.attributes import (
    ANNOTATION_HINT,
    format_annotation,
    format_attributes,
    get_attribute_names,
    get_group_name,
)
from cfxlab.data.labels.encoding import normalize_class_names, normalize_labels
from cfxlab.data.settings import FolderSettings
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.console import track_progress

IMAGE_KEYS = ("image", "img", "pixel_values", "path", "x")
LABEL_KEYS = ("label", "labels", "target", "class", "y")
TRANSFORM_NAME = re.compile(r"transform|augment|preprocess|normali[sz]|(^|_)(tfs?|tfms?|trans|xforms?|augs?)($|_)")
TRANSFORM_MODULES = ("torchvision.transforms", "albumentations", "kornia", "timm.data")
REREAD_COUNT = 32  # a random flip with p=0.5 then goes undetected with probability 2^-32


def list_items(items: Any, indices: Sequence[int], settings: FolderSettings) -> Listing:
    """List the `items` of a list or an array at `indices`.

    Each is an image, an (image, label) pair, or a mapping whose keys `settings` may select.
    """
    progress = track_progress("Reading images", indices, len(indices))
    return Listing([_create_entry(items, index, settings) for index in progress])


def list_torch_dataset(source: Any, indices: Sequence[int], settings: FolderSettings) -> Listing:
    """List the items of the map-style dataset `source` at `indices`, with `settings` as in `list_items`.

    They are read from a copy without transforms, unless such a copy fails.
    """
    classes = getattr(source, "classes", None)
    classes = normalize_class_names(classes) if isinstance(classes, list | tuple | np.ndarray) else None
    with preserve_random_state():
        try:
            untransformed = _disable_transforms(source, for_labels=bool(classes))
            for index in indices[:1]:
                _create_entry(untransformed, index, settings)
        except Exception:  # its code depends on a transform's output, so its images must be usable as transformed
            untransformed = _disable_transforms(source, for_labels=bool(classes), for_images=False)
        entries = list_items(untransformed, indices, settings).entries
        for attempt in range(REREAD_COUNT if entries else 0):
            entry_index = attempt * len(entries) // REREAD_COUNT
            first = entries[entry_index].image
            second = _create_entry(untransformed, indices[entry_index], settings).image
            require(
                isinstance(first, str) or _get_identity(first) == _get_identity(second),
                f"Item {indices[entry_index]} of the {type(source).__name__} differs from one read to the next, as "
                "with random augmentation. Pass a dataset without it, or keep it in an attribute named transform, "
                "which cfxlab disables.",
            )
    return Listing(entries, classes)


def get_absolute_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a normalized absolute path, without resolving symlinks."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def annotate_entry(entry: Entry, item: Any, settings: FolderSettings) -> None:
    """Set the group and the attributes of `entry` from the keys of `item` that `settings` names."""
    group_name = get_group_name(settings)
    attribute_names = get_attribute_names(settings)
    for name in attribute_names if group_name is None else [group_name, *attribute_names]:
        require(
            isinstance(item, Mapping) and name in item,
            f"The items have no key {name!r}, which group_column or attribute_columns names. {ANNOTATION_HINT}",
        )
    entry.group = None if group_name is None else format_annotation(item[group_name])
    entry.attributes = format_attributes({name: item[name] for name in attribute_names})


def _get_identity(image: Path | ImageReader | str) -> Path | str:
    return image.content_hash if isinstance(image, ImageReader) else image


def _create_entry(items: Any, index: int, settings: FolderSettings) -> Entry:
    name = str(index)
    entry = Entry(name, "")
    try:
        item = items[index]
        image, label = _unpack_item(item, settings)
        entry.labels = None if settings.label_column == "none" else normalize_labels(label, f"image {name}")
        annotate_entry(entry, item, settings)
        if isinstance(image, str | os.PathLike):
            entry.id = None
            entry.image = get_absolute_path(image)
        else:
            fetch = partial(_fetch_image, items, index, settings)
            entry.image = _find_undecoded_file(image) or ImageReader.from_image(fetch, image, name, settings)
    except OSError as error:
        entry.image = f"Cannot read image {name}: {summarize_error(error)}"
    return entry


def _fetch_image(items: Any, index: int, settings: FolderSettings) -> Any:
    return _unpack_item(items[index], settings)[0]


def _unpack_item(item: Any, settings: FolderSettings) -> tuple[Any, Any]:
    """Return the image and the label of `item`."""
    if isinstance(item, Mapping):
        image_key = settings.image_column or next((key for key in IMAGE_KEYS if key in item), None)
        label_key = settings.label_column or next((key for key in LABEL_KEYS if key in item), "none")
        if image_key not in item or not (label_key == "none" or label_key in item):
            raise UserError(f"The items have the keys {list(item)}. Set image_column and label_column to two of them.")
        return item[image_key], item.get(label_key)
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _find_undecoded_file(image: Any) -> Path | None:
    """Return the file of a PIL image that is opened but not decoded. Decoding it would leave its pixels in memory."""
    is_undecoded = isinstance(image, Image.Image) and getattr(image, "tile", None) and image.format in FORMATS
    name = getattr(image, "filename", None) if is_undecoded and image.tell() == 0 else None
    return get_absolute_path(name) if name and Path(name).is_file() else None


def _apply_identity(*args: Any, **kwargs: Any) -> Any:
    """Return the inputs unchanged, in torchvision's positional or Albumentations' keyword calling convention."""
    return kwargs if not args else args[0] if len(args) == 1 else args


def _disable_transforms(source: Any, *, for_labels: bool, for_images: bool = True) -> Any:
    """Return a shallow copy of `source`, and of the datasets that it wraps, whose transforms are the identity.

    Label transforms are disabled only if `for_labels`, so that the labels index the dataset's own `classes`.
    """
    if not hasattr(source, "__dict__"):
        return source
    clone = object.__new__(type(source))  # `copy.copy` can recurse in a wrapper's `__getattr__`
    for name, value in vars(source).items():
        if isinstance(value, torch.utils.data.Dataset) and value is not source:
            value = _disable_transforms(value, for_labels=False, for_images=for_images)
        elif isinstance(value, list) and value and isinstance(value[0], torch.utils.data.Dataset):
            value = [_disable_transforms(dataset, for_labels=False, for_images=for_images) for dataset in value]
        elif isinstance(value, list | dict):
            value = copy.copy(value)  # it may be a cache, which must not fill with untransformed images
        elif callable(value) and (TRANSFORM_NAME.search(name) or type(value).__module__.startswith(TRANSFORM_MODULES)):
            is_disabled = for_labels if re.search("target|label", name) else for_images
            value = _apply_identity if is_disabled else value
        vars(clone)[name] = value
    return clone


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global random generators on exit, since a user's dataset or transform may draw from them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
