"""Convert arrays and tensors to images, and reject those whose axes or value range are ambiguous."""

from typing import Any

import numpy as np
from PIL import Image

from cfxlab.data.images.intensity import OVERSHOOT, UINT8_MAX, IntensityRange
from cfxlab.data.images.io import MAX_PIXELS
from cfxlab.errors import UserError, require

CHANNEL_COUNTS = (1, 3, 4)
MAX_NORMALIZED_VALUE = 16  # standardized pixels stay below this, and nearly every image in [0, 255] exceeds it


def is_array(value: object) -> bool:
    """Return whether `value` is a NumPy array, a tensor or another array-like with a shape."""
    return hasattr(value, "__array__") and hasattr(value, "shape")


def to_numpy(array: Any) -> np.ndarray:
    """Convert an array, or a tensor on any device, to a NumPy array that may share its memory."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array  # NumPy has no bfloat16
    return np.asarray(array)


def convert_array_to_image(
    array: Any, subject: str, *, black: float | None = None, white: float | None = None
) -> Image.Image | np.ndarray:
    """Convert an array or tensor to an image.

    Args:
        array: [h, w], [h, w, c] or [c, h, w] with 1, 3 or 4 channels, or a batch of one. Floats must be in [0, 1] or
            [0, 255], unless `black` or `white` is given.
        subject: The start of any error message, such as "The query".
        black: The user's black level.
        white: The user's or the dataset's white level.

    Returns:
        An 8-bit image, or high-bit-depth values [h, w] or [h, w, c] that still need an intensity range.
    """
    require(
        is_array(array),
        f"{subject} is a {type(array).__name__}, but must be a path, a PIL image, an array or a tensor.",
    )
    values = _move_channels_last(to_numpy(array), subject)
    require(values.dtype.kind in "buif", f"{subject} has dtype {values.dtype}, but must be bool, integer or float.")
    if values.dtype == bool:
        return Image.fromarray(values.astype(np.uint8) * UINT8_MAX)
    if values.dtype.itemsize == 1:
        require(values.min() >= 0, f"{subject} has negative int8 values. Pass it as uint8, from 0 to 255.")
        return Image.fromarray(values.astype(np.uint8))
    if values.dtype.kind != "f":
        return values
    require(np.isfinite(values).all(), f"{subject} contains NaN or infinite values.")
    low = float(values.min())
    high = float(values.max())
    nominal_white = 1 if high <= 1 + OVERSHOOT else UINT8_MAX
    is_standard_range = -OVERSHOOT * nominal_white <= low and high <= nominal_white * (1 + OVERSHOOT)
    if nominal_white == UINT8_MAX and high < MAX_NORMALIZED_VALUE:
        is_standard_range = low >= 0 and not (values % 1).any()
    # Floats in [0, 1] are fractions of a high-bit-depth white level, not values on its scale.
    is_fraction_of_white = is_standard_range and nominal_white == 1 and (white or 0) > UINT8_MAX
    if (black is not None or white is not None) and not is_fraction_of_white:
        return values
    if not is_standard_range:
        raise UserError(
            f"{subject} has values from {low:.3g} to {high:.3g}, so it looks normalized, or is in another unit. "
            "Pass the image as it was before Normalize: uint8, or floats from 0 to 1 or 255. If these are its raw "
            "values, set black_level and white_level."
        )
    return Image.fromarray(IntensityRange(0, nominal_white).to_uint8(values))


def _move_channels_last(values: np.ndarray, subject: str) -> np.ndarray:
    """Return `values` as [h, w] for grayscale, or else as [h, w, 3] or [h, w, 4]."""
    shape = list(values.shape)
    if values.ndim == 4:
        require(len(values) == 1, f"{subject} is a batch of {len(values)} images. Pass one image at a time.")
        values = values[0]
    if values.ndim == 3:
        channels_first = values.shape[0] in CHANNEL_COUNTS
        channels_last = values.shape[2] in CHANNEL_COUNTS
        require(
            channels_first or channels_last,
            f"{subject} has shape {shape}, with no axis of 1, 3 or 4 channels first or last.",
        )
        require(
            not (channels_first and channels_last),
            f"{subject} has shape {shape}, so its channels may come first or last. Pass it as a PIL image.",
        )
        values = np.moveaxis(values, 0, 2) if channels_first else values
        values = values[..., 0] if values.shape[2] == 1 else values
    require(
        values.ndim in (2, 3) and values.size,
        f"{subject} has shape {shape}, but an image is [h, w], [h, w, c] or [c, h, w].",
    )
    require(
        values.shape[0] * values.shape[1] <= MAX_PIXELS,
        f"{subject} has shape {shape}, which is over the limit of {MAX_PIXELS:,} pixels.",
    )
    return values
