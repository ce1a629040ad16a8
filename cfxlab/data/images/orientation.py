"""Apply an EXIF orientation (1 to 8) to sizes, points and pixel arrays."""

import numpy as np

# The orientations that flip each stored axis, and those that then transpose the two.
FLIPS_X = (2, 3, 7, 8)
FLIPS_Y = (3, 4, 6, 7)
TRANSPOSES = (5, 6, 7, 8)


def get_upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the width and height of an image of the stored `size` after `orientation` is applied."""
    return size[::-1] if orientation in TRANSPOSES else size


def orient_points(points: np.ndarray, size: tuple[int, int], orientation: int) -> np.ndarray:
    """Map points from a file's stored pixels to its upright pixels.

    Args:
        points: [k, 2] x, y.
        size: The stored width and height.
        orientation: The EXIF orientation.
    """
    x, y = points.T
    x = size[0] - x if orientation in FLIPS_X else x
    y = size[1] - y if orientation in FLIPS_Y else y
    return np.stack([y, x] if orientation in TRANSPOSES else [x, y], axis=1)


def orient_pixels(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return the stored `values` [h, w, c] upright, as a contiguous array."""
    values = values[:, ::-1] if orientation in FLIPS_X else values
    values = values[::-1] if orientation in FLIPS_Y else values
    return np.ascontiguousarray(values.swapaxes(0, 1) if orientation in TRANSPOSES else values)
