"""Zoom and shift images slightly, in a fixed way for each augmentation index."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from torch import Tensor

from cfxlab.regions.geometry import NORMALIZED_BOX, create_sampling_grid, get_box_transform, warp_images
from cfxlab.utils.transfer import upload

ZOOMS = (1.01, 0.98, 1.03, 0.99, 1.02)
SHIFTS = (0.012, 0.022, 0.017)  # as fractions of the image's width and height
GOLDEN_ANGLE = 2.399963  # in radians; its multiples point in evenly spread directions


def augment_images(images: Tensor, augmentation_indices: Sequence[int]) -> Tensor:
    """Zoom `images` [n, 3, h, w] in [0, 1] by 1 to 3%, and shift them by 1 to 2%. Index 0 leaves an image as it is.

    `robust_flip_rate` shifts by whole pixels with no zoom and applies JPEG compression, and this does neither.
    """
    if not any(augmentation_indices):
        return images
    height, width = images.shape[2:]
    transforms = np.array([_get_transform(index, width, height) for index in augmentation_indices], np.float32)
    grid = create_sampling_grid(upload(transforms, images.device), (height, width))
    return warp_images(images, grid, "bicubic").clamp_(0, 1)


@cache
def _get_transform(augmentation_index: int, width: int, height: int) -> np.ndarray:
    """Return the transform [2, 3] from output pixels to normalized input coordinates."""
    box = np.array(NORMALIZED_BOX, float)
    if augmentation_index:
        angle = augmentation_index * GOLDEN_ANGLE
        shift = 2 * SHIFTS[augmentation_index % len(SHIFTS)] * np.array([math.cos(angle), math.sin(angle)] * 2)
        box = box / ZOOMS[augmentation_index % len(ZOOMS)] - shift
    return get_box_transform((0, 0, width, height), box.tolist())[:2]
