"""A dataset whose images stay in the caller's list, torch dataset or table, and are fetched on demand."""

import io
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.arrays import convert_array_to_image
from cfxlab.data.images.high_bit_depth import read_high_bit_depth_values
from cfxlab.data.images.intensity import ValueRange
from cfxlab.data.images.io import convert_to_rgb, load_image, read_value_range
from cfxlab.data.labels.encoding import Labels, apply_class_names, set_labels
from cfxlab.data.settings import FolderSettings
from cfxlab.data.verified_files import UnstableImageError, compute_bytes_hash
from cfxlab.errors import require
from cfxlab.utils.cache import compute_hash

type ImageData = bytes | Image.Image | np.ndarray  # an encoded file, an upright RGB image, or high-bit-depth values


@dataclass
class ImageReader:
    """The accessor of one image that has no file, with the hash that the image had when the dataset was created."""

    fetch: Callable[[], Any]  # returns the bytes of a file, a PIL image, an array or a tensor
    black: float | None  # the user's levels, which determine how floats are read
    white: float | None
    content_hash: str

    @classmethod
    def from_image(cls, fetch: Callable[[], Any], image: Any, name: str, settings: FolderSettings) -> ImageReader:
        """Create a reader, and hash its image.

        Args:
            fetch: The function that returns the image.
            image: The value that `fetch` has just returned.
            name: The image's id, for error messages.
            settings: The source of the black and white levels.
        """
        reader = cls(fetch, settings.black_level, settings.white_level, "")
        reader.content_hash = _hash_image_data(reader._convert_image(image, name))
        return reader

    def read(self, name: str) -> ImageData:
        """Fetch the image `name`. Raise if it has changed, since its results would be cached under a stale hash."""
        data = self._convert_image(self.fetch(), name)
        if _hash_image_data(data) != self.content_hash:
            raise UnstableImageError(
                f"Image {name} differs from one read to the next. Pass the data without random augmentation, and "
                "do not modify it while it is in use."
            )
        return data

    def _convert_image(self, image: Any, name: str) -> ImageData:
        if isinstance(image, bytes):
            return image
        if not isinstance(image, Image.Image):
            image = convert_array_to_image(image, f"Image {name}", black=self.black, white=self.white)
        values = image if isinstance(image, np.ndarray) else read_high_bit_depth_values(image)
        return convert_to_rgb(image) if values is None else values


@dataclass
class Entry:
    """One image of a source, before the dataset's classes and ids are known."""

    id: str | None  # None for a file whose id is derived from its path
    image: Path | ImageReader | str  # a string is the error message of an unreadable image
    labels: Labels = None
    split: str | None = None
    group: str | None = None
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass
class Listing:
    """The images of a source, and its own class names if it has any."""

    entries: list[Entry]
    classes: list[str] | None = None


@dataclass(eq=False)
class IndexedDataset(Dataset):
    """A dataset whose samples have either a path or an `ImageReader`. It is picklable if its source is."""

    readers: dict[str, ImageReader] = field(default_factory=dict, kw_only=True, repr=False)  # by sample id
    # Images are loaded from several threads, and a torch dataset may not be thread-safe.
    _lock: Any = field(default_factory=threading.Lock, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def render(self, sample: Sample) -> Image.Image:
        """Fetch the image from its source."""
        source = self._read_source(sample)
        if isinstance(source, io.BytesIO):
            return load_image(source, levels=sample.levels)
        return source if isinstance(source, Image.Image) else convert_to_rgb(source, levels=sample.levels)

    def open_file(self, sample: Sample) -> io.BytesIO | None:
        """Return the sample's encoded file, or None if its source holds pixels."""
        if not self._has_reader(sample):
            return super().open_file(sample)
        source = self._read_source(sample)
        return source if isinstance(source, io.BytesIO) else None

    def get_content_hash(self, sample: Sample) -> str:
        """Return the hash of the sample's file, or the hash that its reader holds."""
        if not sample.digest and self._has_reader(sample):
            sample.digest = self.readers[sample.id].content_hash
        return super().get_content_hash(sample)

    def needs_validation(self, sample: Sample) -> bool:
        """Return True, since any of these images may be high-bit-depth."""
        return True

    def get_value_range(self, sample: Sample) -> ValueRange | None:
        """Return the value range of a high-bit-depth image, or None for 8 bits. Raise `UserError` if it is corrupt."""
        if self._has_reader(sample):
            return read_value_range(self._read_source(sample))
        return super().get_value_range(sample)

    def _has_reader(self, sample: Sample) -> bool:
        return sample.id in self.readers and not (sample.path or sample.picture)

    def _read_source(self, sample: Sample) -> io.BytesIO | Image.Image | np.ndarray:
        with self._lock:
            data = self.readers[sample.id].read(sample.id)
        if not isinstance(data, bytes):
            return data
        file = io.BytesIO(data)
        file.name = sample.id  # for error messages
        return file


def create_indexed_dataset(listing: Listing, classes: Sequence[str] | None) -> Dataset:
    """Create the dataset of `listing`. An image that is listed twice, as with oversampling, counts once."""
    directories = {
        entry.image.parent for entry in listing.entries if entry.id is None and isinstance(entry.image, Path)
    }
    root = os.path.commonpath(directories) if directories else ""
    entries: dict[str, Entry] = {}
    for entry in listing.entries:
        name = entry.id or Path(str(entry.image)).relative_to(root).as_posix()
        first = entries.setdefault(name, entry)
        require(first.labels == entry.labels, f"The image {name} is listed twice, with different labels. Keep one.")
        require(first.split == entry.split, f"The image {name} is in two splits. Keep it in one.")
        require(first.group == entry.group, f"The image {name} is in two groups. Keep it in one.")
    require(entries, "The dataset is empty.")
    samples = [
        Sample(
            name,
            None,
            entry.split,
            entry.image if isinstance(entry.image, Path) else None,
            group=entry.group,
            attributes=entry.attributes,
        )
        for name, entry in entries.items()
    ]
    class_names = set_labels(samples, [entry.labels for entry in entries.values()], listing.classes or classes)
    errors = {name: entry.image for name, entry in entries.items() if isinstance(entry.image, str)}
    readers = {name: entry.image for name, entry in entries.items() if isinstance(entry.image, ImageReader)}
    readable = [sample for sample in samples if sample.id not in errors]
    dataset = IndexedDataset(class_names, readable, damaged=errors, readers=readers)
    return apply_class_names(dataset, classes if listing.classes else None)


def _hash_image_data(data: ImageData) -> str:
    return compute_bytes_hash(data) if isinstance(data, bytes) else compute_hash(np.asarray(data))
