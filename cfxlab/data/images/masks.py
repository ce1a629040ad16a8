"""Decode an object mask from an image file in any of the usual encodings, and align it with its image."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from cfxlab.data.images.io import open_image
from cfxlab.data.images.orientation import TRANSPOSES, orient_pixels

MAX_LABEL_COUNT = 64  # a mask with more distinct values is soft
MAX_LABEL = 127  # a mask with a higher peak may be soft
MAX_BACKGROUND_LEVEL = 16  # of 255, in a color cutout on black
ASPECT_TOLERANCE = 0.02  # of the logarithm of the aspect ratio, beyond rounding to whole pixels

type Size = tuple[int, int]  # width and height


def decode_mask(file: Path | BinaryIO) -> np.ndarray:
    """Return the bool mask [h, w] in `file`, with the file's own EXIF orientation applied.

    The object is the opaque part if the opacity varies, and otherwise the part that is not black.
    """
    with open_image(file, "mask") as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        return _binarize(np.asarray(image))
    red, green, blue, alpha = map(np.asarray, image.convert("RGBA").split())
    if alpha.min() < alpha.max() / 2:
        return _binarize(alpha)
    brightness = np.maximum(np.maximum(red, green), blue)
    is_gray = np.array_equal(red, green) and np.array_equal(red, blue)
    if image.mode == "P" and (not brightness.any() or (brightness.all() and not is_gray)):
        return np.asarray(image) > 0  # the palette has no black background, so only the indices are meaningful
    if is_gray:
        return _binarize(brightness)
    return brightness > (0 if image.getcolors(MAX_LABEL_COUNT) else MAX_BACKGROUND_LEVEL)


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Return whether one size is a multiple of the other, apart from rounding."""
    difference = abs(np.log(first[0] * second[1] / (first[1] * second[0])))
    return bool(difference <= ASPECT_TOLERANCE + 1 / min(*first, *second))


def detect_stored_frame(mask_size: Size, image_size: Size, orientation: int) -> bool | None:
    """Return whether a mask was drawn on its image's stored pixels, or None if the sizes can't tell.

    Args:
        mask_size: The size of the mask.
        image_size: The size of the upright image.
        orientation: The image's EXIF orientation.
    """
    fits_upright = has_same_aspect_ratio(mask_size, image_size)
    fits_stored = has_same_aspect_ratio(mask_size, image_size[::-1])
    return fits_stored if orientation in TRANSPOSES and fits_stored != fits_upright else None


def align_mask(mask: np.ndarray, image_size: Size, orientation: int, *, assume_stored_frame: bool) -> np.ndarray:
    """Rotate and resize the bool `mask` to its upright image.

    Args:
        mask: [h, w].
        image_size: The size of the upright image.
        orientation: The image's EXIF orientation.
        assume_stored_frame: The result of `detect_stored_frame` to assume where it is None.
    """
    is_stored_frame = detect_stored_frame((mask.shape[1], mask.shape[0]), image_size, orientation)
    if assume_stored_frame if is_stored_frame is None else is_stored_frame:
        mask = orient_pixels(mask, orientation)
    if mask.shape[::-1] == image_size:
        return mask
    return np.asarray(Image.fromarray(mask.astype(np.float32)).resize(image_size, Image.Resampling.BILINEAR)) >= 0.5


def _binarize(values: np.ndarray) -> np.ndarray:
    """Return the nonzero pixels of a map of integer labels, or those of a soft mask that reach half of its peak."""
    levels = np.unique(values)
    peak = levels[-1]
    # A peak far above all other values is a label too, as 255 is for the boundaries in PASCAL VOC.
    has_label_range = peak <= MAX_LABEL or (levels[:-1] < peak / 2).all()
    return values > 0 if len(levels) <= MAX_LABEL_COUNT and has_label_range else values >= peak / 2
