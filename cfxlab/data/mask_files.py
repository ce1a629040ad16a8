"""Match the files in `dataset.masks` to samples, and validate them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cfxlab.data.base import Dataset, Sample, shuffle_by_id
from cfxlab.data.images.io import read_size_and_orientation
from cfxlab.data.images.masks import decode_mask, detect_stored_frame, has_same_aspect_ratio
from cfxlab.data.images.orientation import get_upright_size
from cfxlab.data.paths import PathIndex, has_image_suffix, list_image_files
from cfxlab.errors import UserError, require
from cfxlab.utils.console import log_message, track_progress

MASK_NAME_SUFFIX = re.compile(r"[ _.-](mask|seg|segmentation)(?=\.\w+$)", re.IGNORECASE)  # as in 001_mask.png
PROBE_MASK_COUNT = 32  # masks that are decoded to validate the encoding
MIN_INVERTED_FRACTION = 0.9  # of a mask's border that is object, and of the masks with such a border


def resolve_mask_directory(masks: object, root: Path | None = None) -> Path:
    """Return the absolute directory `masks`, relative to the working directory or else to the directory `root`."""
    if not isinstance(masks, str | os.PathLike):
        raise UserError(f"dataset.masks must be the path of a directory, but is a {type(masks).__name__}.")
    path = Path(masks).expanduser()
    directory = root / path if root and not path.is_dir() else path
    require(directory.is_dir(), f"dataset.masks: there is no directory at {path}.")
    return directory.resolve()


def exclude_mask_files(root: Path, images: Sequence[Path], mask_directory: Path) -> list[Path]:
    """Return the `images`, which are relative to `root`, without those that are masks in `mask_directory`."""
    if not mask_directory.is_relative_to(root.resolve()):
        return list(images)
    prefix = mask_directory.relative_to(root.resolve())
    if prefix.parts:
        return [image for image in images if not image.is_relative_to(prefix)]
    return [image for image in images if not MASK_NAME_SUFFIX.search(image.name)]


def attach_masks(dataset: Dataset, directory: Path) -> None:
    """Set each sample's `mask_path` to its file below `directory`, or to None if it has none."""
    image_paths = {sample.path.resolve() for sample in dataset.samples if sample.path}
    files = [file for file in list_image_files(directory) if file not in image_paths]
    require(files, f"dataset.masks={directory} contains no masks. Save them as PNG files at the images' paths.")
    index = PathIndex([MASK_NAME_SUFFIX.sub("", file.relative_to(directory).as_posix()) for file in files])
    owners: dict[Path, Sample] = {}
    for sample in dataset.samples:
        sample.mask_path = _find_mask_file(sample, index, files)
        sample.mask_file_hash = ""
        if sample.mask_path and (owner := owners.setdefault(sample.mask_path, sample)) is not sample:
            raise UserError(
                f"dataset.masks: {sample.mask_path} matches both {owner.id} and {sample.id}. "
                "Save each mask at its image's relative path."
            )
    if unmatched := [sample.id for sample in dataset.samples if not sample.mask_path]:
        expected = f"{_remove_extension(unmatched[0])}.png"
        require(
            owners,
            f"No file in dataset.masks={directory} matches an image. The mask of {unmatched[0]} must be at {expected}, "
            f"but the files have paths such as {files[0].relative_to(directory).as_posix()}.",
        )
        log_message(f"dataset.masks has no mask for {len(unmatched):,} images, such as {unmatched[0]} ({expected}).")
    dataset.has_user_masks = True


def validate_masks(dataset: Dataset, samples: Sequence[Sample]) -> bool:
    """Reject unusable mask files of `samples`, and return whether most were drawn without the EXIF orientation."""
    stored_frames = []
    mask_sizes = set()
    mismatch = ""
    for sample in track_progress("Checking masks", samples, len(samples)):
        assert sample.mask_path
        mask_size = get_upright_size(*read_size_and_orientation(sample.mask_path, "mask"))
        image_size, orientation = dataset.get_size_and_orientation(sample)
        mask_sizes.add(mask_size)
        if (is_stored_frame := detect_stored_frame(mask_size, image_size, orientation)) is not None:
            stored_frames.append(is_stored_frame)
        elif not (mismatch or has_same_aspect_ratio(mask_size, image_size)):
            mismatch = (
                f"The mask {sample.mask_path} is {mask_size[0]} × {mask_size[1]} pixels, but its image is "
                f"{image_size[0]} × {image_size[1]}."
            )
    if mismatch:  # a segmentation network resizes every image to one square
        is_fixed_square = len(mask_sizes) == 1 and len(set(*mask_sizes)) == 1
        require(is_fixed_square, f"{mismatch} Save it with the image's aspect ratio and rotation.")
        log_message(f"{mismatch} All masks have that size, so each is stretched over its whole image.")
    _validate_encoding([sample.mask_path for sample in shuffle_by_id(samples) if sample.mask_path])
    return 2 * sum(stored_frames) > len(stored_frames)


def _validate_encoding(paths: Sequence[Path]) -> None:
    """Reject masks that are all empty, or whose background is not black."""
    border_fractions = []
    for mask in filter(np.any, map(decode_mask, paths)):
        border_fractions.append(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())
        if len(border_fractions) == PROBE_MASK_COUNT:
            break
    hint = "In dataset.masks, the background must be 0 or transparent, and the object any other value."
    require(border_fractions, f"Every mask, such as {paths[0]}, is empty. {hint}")
    require(
        np.mean(np.array(border_fractions) >= MIN_INVERTED_FRACTION) < MIN_INVERTED_FRACTION,
        f"The masks, such as {paths[0]}, mark the image's whole border as the object, so they look inverted. {hint}",
    )


def _find_mask_file(sample: Sample, index: PathIndex, files: Sequence[Path]) -> Path | None:
    """Return the one of `files` whose relative path is the longest suffix of the image's. A PNG file is preferred."""
    name = sample.path.absolute().as_posix() if sample.path else sample.id
    matches = {files[match] for variant in {name, _remove_extension(name)} for match in index.find(variant)}
    ranks = {file: (len(file.parts), file.suffix.lower() == ".png") for file in matches}
    best = sorted(file for file, rank in ranks.items() if rank == max(ranks.values()))
    if len(best) > 1:
        raise UserError(f"dataset.masks: both {best[0]} and {best[1]} match the image {sample.id}. Keep one.")
    return best[0] if best else None


def _remove_extension(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name
