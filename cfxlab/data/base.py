"""The dataset interface: samples, keypoint parts and the dataset itself."""

import copy
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from cfxlab.data.images.arrays import convert_array_to_image
from cfxlab.data.images.intensity import (
    UINT8_MAX,
    IntensityRange,
    ValueRange,
    describe_intensity_range,
    hash_with_intensity_range,
    select_intensity_range,
)
from cfxlab.data.images.io import (
    convert_to_rgb,
    find_source_file,
    load_image,
    read_size_and_orientation,
    read_value_range,
)
from cfxlab.data.images.masks import align_mask, decode_mask
from cfxlab.data.images.orientation import get_upright_size
from cfxlab.data.names import normalize_unnumbered_name
from cfxlab.data.settings import FolderSettings
from cfxlab.data.sides import pair_sides
from cfxlab.data.verified_files import compute_bytes_hash, compute_file_hash, read_verified_file, require_unchanged
from cfxlab.errors import format_suggestion, require
from cfxlab.utils.cache import Reservation, compute_hash
from cfxlab.utils.console import log_message

if TYPE_CHECKING:
    from torch import Tensor

MAX_CLASSES = 25_000
QUERY_ID_HASH_LENGTH = 8  # hex digits in the id of a query that has no path

type ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


@dataclass(eq=False)
class Sample:
    """One image of a dataset. Its pixels come from `path`, `picture`, `mirrors`, or else `Dataset.render`."""

    id: str  # stable, and unique within the dataset
    label: int | None  # an index into `Dataset.classes`; None if the class is unknown
    split: str | None = None  # "train" or "test"; None lets cfxlab choose
    path: Path | None = None
    keypoints: np.ndarray | None = None  # [k, 2] x, y in the upright image; NaN where hidden
    picture: Image.Image | None = None  # RGB, for an image that has no file
    mirrors: Sample | None = None  # the sample of which this is the horizontal flip
    digest: str = ""  # the content hash, once computed
    # The intensity range of a high-bit-depth image, set by `prepare_dataset`.
    levels: IntensityRange | None = field(default=None, kw_only=True)
    # In a multi-label dataset, the indices of all the image's classes. `label` is then None.
    labels: frozenset[int] | None = field(default=None, kw_only=True)
    # In a multi-label dataset, the indices of the classes that are neither known to be present nor to be absent.
    uncertain_labels: frozenset[int] = field(default=frozenset(), kw_only=True)
    # The hash of the file or the pixels that `digest` was computed from. Every later read is verified against it.
    source_hash: str = field(default="", kw_only=True)
    # The patient, video or other unit that the image belongs to. None makes the image a unit by itself.
    group: str | None = field(default=None, kw_only=True)
    # The values by which accuracy is broken down, by column. A missing value has no key.
    attributes: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    mask_path: Path | None = field(default=None, kw_only=True)  # the file of the object's mask
    mask_file_hash: str = field(default="", kw_only=True)  # once computed; every later read is verified against it
    is_split_drawn: bool = field(default=False, kw_only=True)  # whether `prepare_dataset` chose `split`


@dataclass(frozen=True)
class Parts:
    """Keypoint names, the part that each belongs to, and the coarser group that `loss.simplify` uses."""

    keypoints: Sequence[str]
    parts: Sequence[str]
    groups: Sequence[str]

    @classmethod
    def named(cls, keypoints: Sequence[str], groups: Mapping[str, Sequence[str]] | None = None) -> Parts:
        """Create the parts from keypoint names. Left and right keypoints belong to the same part.

        Args:
            keypoints: The keypoint names.
            groups: Each group's keypoints or parts, by group name. A part in no group forms its own group.
        """
        parts = [part for _, part in pair_sides(keypoints)]
        for index, name in enumerate(keypoints):  # a side that is the first or last word needs no counterpart
            if (part := re.sub(r"^(left|right)[ _-]|[ _-](left|right)$", "", name, flags=re.I)) != name:
                parts[index] = part
        group_by_member = {
            normalize_unnumbered_name(member): group for group, members in (groups or {}).items() for member in members
        }
        known_names = {normalize_unnumbered_name(name) for name in (*keypoints, *parts)}
        for member in group_by_member:
            require(
                member in known_names,
                f"dataset.groups names {member!r}, which is not a part.{format_suggestion(member, known_names)}",
            )
        keypoint_groups = []
        for keypoint, part in zip(keypoints, parts, strict=True):
            part_group = group_by_member.get(normalize_unnumbered_name(part), part)
            keypoint_groups.append(group_by_member.get(normalize_unnumbered_name(keypoint), part_group))
        return cls(list(keypoints), parts, keypoint_groups)

    def merge_keypoints(self, simplify: bool = False) -> tuple[list[str], list[int]]:
        """Return the distinct parts, or groups if `simplify`, and each keypoint's index among them."""
        assignments = self.groups if simplify else self.parts
        names = list(dict.fromkeys(assignments))
        return names, [names.index(name) for name in assignments]

    def get_mirror_indices(self) -> list[int]:
        """Return the index of each keypoint's left/right counterpart, or its own index if it has none."""
        return [index for index, _ in pair_sides(self.keypoints)]


@dataclass(eq=False)
class Dataset:
    """Named classes and their samples. A dataset whose images have no files subclasses this and overrides `render`.

    `cfxlab.data.prepare.prepare_dataset` validates and splits it. `FolderSettings` describes the fields of the same
    names.
    """

    classes: list[str]
    samples: list[Sample]
    parts: Parts | None = None  # None if the samples have no keypoints
    test_share: float = FolderSettings.test_share
    damaged: dict[str, str] = field(default_factory=dict)  # the error message of each unreadable image, by id
    white_level: float | None = field(default=FolderSettings.white_level, kw_only=True)
    black_level: float | None = field(default=FolderSettings.black_level, kw_only=True)
    fit_tolerance: float = field(default=FolderSettings.fit_tolerance, kw_only=True)
    # The intensity ranges that `prepare_dataset` chose for high-bit-depth images, under "integer" and "float".
    levels: dict[str, IntensityRange] = field(default_factory=dict, kw_only=True)
    reservation: Reservation | None = field(default=None, kw_only=True, repr=False)  # if the files are in the cache
    # Whether `dataset.masks` was given, so that a search may use `get_mask`. Other masks serve only the metrics.
    has_user_masks: bool = field(default=False, kw_only=True)
    # Whether the mask files ignore their images' EXIF orientation, as `prepare_dataset` infers from their sizes.
    has_unrotated_masks: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require(
            len(self.classes) <= MAX_CLASSES, f"{len(self.classes):,} classes are over the limit of {MAX_CLASSES:,}."
        )

    def image(self, sample: Sample) -> Image.Image:
        """Load `sample` as an upright 8-bit RGB image. The result may be shared, so copy it before modifying it."""
        if sample.mirrors:
            return ImageOps.mirror(self.image(sample.mirrors))
        if sample.path:
            return load_image(_read_image_file(sample), levels=sample.levels)
        image = sample.picture or self.render(sample)
        if sample.source_hash:
            require_unchanged(f"image {sample.id}", sample.source_hash, compute_hash(np.asarray(image)))
        return image

    def snapshot_image(self, sample: Sample) -> Callable[[], Image.Image]:
        """Read the sample's file now, and return a function that decodes it even if the file changes or is removed."""
        if sample.mirrors:
            load_original = self.snapshot_image(sample.mirrors)
            return lambda: ImageOps.mirror(load_original())
        if not sample.path or type(self).image is not Dataset.image:
            image = self.image(sample)
            return lambda: image
        file = _read_image_file(sample)
        return lambda: load_image(copy.copy(file), levels=sample.levels)

    def get_image_size(self, sample: Sample) -> tuple[int, int]:
        """Return the width and height of `image(sample)`, without decoding a file."""
        return self.get_size_and_orientation(sample)[0]

    def get_size_and_orientation(self, sample: Sample) -> tuple[tuple[int, int], int]:
        """Return `get_image_size(sample)`, and the EXIF orientation of the sample's file, or 1 if it has none."""
        if not sample.path:
            return self.image(sample).size, 1
        stored_size, orientation = read_size_and_orientation(sample.path)
        return get_upright_size(stored_size, orientation), orientation

    def open_file(self, sample: Sample) -> io.BytesIO | None:
        """Return the encoded file that `image(sample)` decodes, or None if its pixels have another source."""
        if sample.mirrors or not sample.path or type(self).image is not Dataset.image:
            return None
        return _read_image_file(sample)

    def render(self, sample: Sample) -> Image.Image:
        """Return the RGB image of a sample whose `path` and `picture` are None."""
        raise NotImplementedError(f"Sample {sample.id} has path=None and picture=None. Override Dataset.render.")

    def get_content_hash(self, sample: Sample) -> str:
        """Return the hash of the sample's file or pixels, and store it in `sample.digest`."""
        if not sample.digest:
            if sample.path:
                sample.source_hash = sample.source_hash or compute_file_hash(sample.path)
            else:
                sample.source_hash = compute_hash(np.asarray(self.image(sample)))
            sample.digest = sample.source_hash
        return sample.digest

    def needs_validation(self, sample: Sample) -> bool:
        """Return whether the image may be corrupt or high-bit-depth, so that `get_value_range` must be called."""
        return sample.path is not None

    def get_value_range(self, sample: Sample) -> ValueRange | None:
        """Return the value range of a high-bit-depth image, or None for 8 bits. Raise `UserError` if it is corrupt."""
        return read_value_range(sample.path) if sample.path else None

    def get_keypoints(self, sample: Sample) -> np.ndarray | None:
        """Return [k, 2] x, y in the pixels of `image(sample)`, NaN where hidden, or None if the sample has none.

        In a mirrored sample the left and right keypoints are swapped, as in an annotation of the flipped image.
        """
        if not sample.mirrors:
            return sample.keypoints
        points = self.get_keypoints(sample.mirrors)
        if points is None:
            return None
        points = np.asarray(points) * (-1, 1) + (self.get_image_size(sample.mirrors)[0], 0)
        return points[self.parts.get_mirror_indices()] if self.parts else points

    def get_mask(self, sample: Sample) -> np.ndarray | None:
        """Return the bool mask [h, w] of the object in `image(sample)`, or None if it is unknown.

        A subclass whose masks have no files overrides this, and delegates mirrored samples to `super()`.
        """
        if sample.mirrors:
            mask = self.get_mask(sample.mirrors)
            return None if mask is None else mask[:, ::-1].copy()
        if not sample.mask_path:
            return None
        mask = decode_mask(_read_mask_file(sample))
        return align_mask(mask, *self.get_size_and_orientation(sample), assume_stored_frame=self.has_unrotated_masks)

    def get_mask_hash(self, sample: Sample) -> str:
        """Return a hash that, with the content hash, identifies `get_mask(sample)`. It is "" if there is no mask."""
        if sample.mirrors:
            mask_hash = self.get_mask_hash(sample.mirrors)
            return mask_hash and compute_hash("mirrored", mask_hash)
        if sample.mask_path:
            sample.mask_file_hash = sample.mask_file_hash or compute_bytes_hash(_read_mask_file(sample).getvalue())
            return compute_hash(sample.mask_file_hash, self.has_unrotated_masks)
        mask = self.get_mask(sample)
        return "" if mask is None else compute_hash(mask)

    def get_differing_parts(self, first: int, second: int) -> set[str] | None:
        """Return the ground-truth parts in which the classes `first` and `second` differ, or None if unknown."""
        return None

    def split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`, which is "train" or "test"."""
        return [sample for sample in self.samples if sample.split == name]

    @property
    def is_split_given(self) -> bool:
        """Whether the data states its test split: it has stated test images, and no labeled one that cfxlab drew."""
        test_samples = self.split("test")
        drawn = [sample for sample in test_samples if sample.is_split_drawn]
        has_drawn_labels = any(sample.label is not None or sample.labels is not None for sample in drawn)
        return len(drawn) < len(test_samples) and not has_drawn_labels

    @property
    def multi_label(self) -> bool:
        """Whether the samples have sets of `labels` instead of one `label`."""
        return any(sample.labels is not None for sample in self.samples)

    def copy(self) -> Dataset:
        """Return a copy with copied samples, without their intensity ranges, computed hashes or cached properties."""
        dataset = copy.copy(self)
        dataset.samples = [copy.copy(sample) for sample in self.samples]
        for sample in dataset.samples:
            sample.mask_file_hash = ""
            if sample.levels or sample.source_hash:
                sample.levels = None
                sample.source_hash = ""
                sample.digest = ""
        for property_name in ("mirrored", "digest", "keypoint_digest", "annotation_hashes"):
            vars(dataset).pop(property_name, None)
        return dataset

    @cached_property
    def mirrored(self) -> list[Sample]:
        """The horizontal flip of each sample, in the same order and in no split."""
        return [
            Sample(
                f"{sample.id} (mirrored)",
                sample.label,
                mirrors=sample,
                digest=compute_hash("mirrored", self.get_content_hash(sample)),
                labels=sample.labels,
                uncertain_labels=sample.uncertain_labels,
                group=sample.group,
                attributes=sample.attributes,
            )
            for sample in self.samples
        ]

    @cached_property
    def digest(self) -> str:
        """The hash of the classes, and of each sample's id, label, split and image."""
        rows = [
            (
                sample.id,
                sample.label if sample.labels is None else sorted(sample.labels),
                sample.split,
                self.get_content_hash(sample),
                *sorted(sample.uncertain_labels),
            )
            for sample in self.samples
        ]
        return compute_hash(self.classes, rows)

    @cached_property
    def keypoint_digest(self) -> str:
        """The hash of the parts and of the samples' stored keypoints."""
        keypoints = [sample.keypoints for sample in self.samples if sample.keypoints is not None]
        return compute_hash(self.parts, np.array(keypoints))

    @cached_property
    def annotation_hashes(self) -> dict[str, str]:
        """The hashes of the user's "masks", "groups" and "attributes", each only if there are any."""
        columns: dict[str, list[object]] = {
            "masks": list(map(self.get_mask_hash, self.samples)) if self.has_user_masks else [],
            "groups": [sample.group for sample in self.samples],
            "attributes": [dict(sample.attributes) for sample in self.samples],
        }
        return {name: compute_hash(values) for name, values in columns.items() if any(values)}

    def create_query_sample(self, image: ImageSource) -> Sample:
        """Create a query from a single image, or return the dataset's own sample if that has the same file content.

        Args:
            image: A path, a PIL image, or an array or tensor that `convert_array_to_image` accepts. If it is
                high-bit-depth, it is scaled with the dataset's intensity range.

        Returns:
            The sample. Without a path, its id is derived from its pixels, as in "photo-3fa9c01b".
        """
        if isinstance(image, str | os.PathLike):
            path = Path(image).expanduser()
            value_range, levels = self._select_query_range(path)
            content_hash = hash_with_intensity_range(compute_file_hash(path), value_range, levels)
            existing = next((sample for sample in self.samples if sample.digest == content_hash), None)
            return existing or Sample(path.name, None, picture=load_image(path, levels=levels), digest=content_hash)

        source: Path | Image.Image | np.ndarray
        if isinstance(image, Image.Image):
            source = find_source_file(image) or image
        else:
            white = self.white_level
            if white is None:
                white = max((levels.white for levels in self.levels.values() if levels.white > UINT8_MAX), default=None)
            source = convert_array_to_image(image, "The query", black=self.black_level, white=white)
        _, levels = self._select_query_range(source)
        rgb = load_image(source, levels=levels) if isinstance(source, Path) else convert_to_rgb(source, levels=levels)
        content_hash = compute_hash(np.asarray(rgb))
        return Sample(f"photo-{content_hash[:QUERY_ID_HASH_LENGTH]}", None, picture=rgb, digest=content_hash)

    def _select_query_range(
        self, source: Path | Image.Image | np.ndarray
    ) -> tuple[ValueRange | None, IntensityRange | None]:
        """Return a query's value range and intensity range, both None for 8 bits. Log a new or clipping range."""
        value_range = read_value_range(source)
        if not value_range:
            return None, None
        levels = select_intensity_range(value_range, self.levels, black=self.black_level, white=self.white_level)
        if levels not in self.levels.values() or value_range.low < levels.black or value_range.high > levels.white:
            log_message(describe_intensity_range([value_range], levels, "The query has"))
        return value_range, levels


def _read_image_file(sample: Sample) -> io.BytesIO:
    assert sample.path
    return read_verified_file(sample.path, sample.source_hash, "image")


def _read_mask_file(sample: Sample) -> io.BytesIO:
    assert sample.mask_path
    return read_verified_file(sample.mask_path, sample.mask_file_hash, "mask")


def shuffle_by_id(samples: Iterable[Sample]) -> list[Sample]:
    """Return `samples` sorted by the hashes of their ids: a pseudorandom order that is the same on every machine."""
    return sorted(samples, key=lambda sample: compute_hash(sample.id))
