"""The descriptor of one image: its crop, features for matching, and its object's mask."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cfxlab.regions.geometry import Extent, get_extent, get_grid_shape, resize
from cfxlab.regions.morphology import dilate, get_largest_component
from cfxlab.utils.transfer import upload

REGION_GRID_SIDE = 56  # region masks lie on a grid of about this many cells a side
DEVICE_FIELDS = ("image", "detail", "mask", "features")
MIN_OCCUPIED_COVERAGE = 0.1  # of a feature cell that the object occupies


@dataclass(eq=False, kw_only=True)
class ImageDescriptor:
    """One image's crop and what has been computed from it. The tensors are on a device, and the arrays on the host.

    Attributes:
        image: [h, w, 3] uint8, the model's input.
        detail: The same crop with more pixels, from which a donor's regions are sampled without blurring them.
        mask: [mask height, mask width] uint8, 255 on the object.
        features: [rows, columns, d] float16 unit vectors on the feature grid.
        cell_coverage: [rows, columns] the fraction of each cell of the feature grid that the object covers.
        free_cells: [rows, columns] whether a cell of the feature grid lies clear of the main object.
        coverage: The fraction of each cell of the region grid that the object covers.
        main_object: Whether each cell of the region grid belongs to the object's largest component.
        colors: [3, region grid] uint8, the crop on that grid.
        thumbnail: The result of `create_thumbnail` for the whole image, which identifies its near-duplicates.
        crop_box: [4] left, top, right and bottom of the crop, in the image's pixels.
        image_size: [2] the image's width and height.
    """

    image: Tensor
    detail: Tensor
    mask: Tensor
    features: Tensor
    cell_coverage: np.ndarray
    free_cells: np.ndarray
    coverage: np.ndarray
    main_object: np.ndarray
    colors: np.ndarray
    thumbnail: np.ndarray
    crop_box: np.ndarray
    image_size: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> ImageDescriptor:
        """Create a descriptor on `device` from an array for each attribute."""
        return cls(**arrays | {name: upload(arrays[name], device) for name in DEVICE_FIELDS})  # type: ignore[arg-type]

    @property
    def extent(self) -> Extent:
        """The crop's width and height in crop units."""
        return get_extent(self.image.shape[:2])

    @property
    def is_padded(self) -> bool:
        """Whether the crop extends beyond the image."""
        return bool((self.crop_box[:2] < 0).any() or (self.crop_box[2:] > self.image_size).any())

    @property
    def cut_cells(self) -> np.ndarray:
        """Whether each cell of the region grid lies on an edge of the crop beyond which the image continues."""
        cells = np.zeros(self.coverage.shape, bool)
        left, top = self.crop_box[:2] >= 1
        right, bottom = self.crop_box[2:] <= self.image_size - 1
        cells[:, 0] |= left
        cells[0] |= top
        cells[:, -1] |= right
        cells[-1] |= bottom
        return cells

    @property
    def nbytes(self) -> int:
        """The size in bytes of its tensors and arrays."""
        return sum(values.nbytes for values in vars(self).values())


def describe_crops(images: Tensor, masks: Tensor, features: Tensor, extent: Extent) -> dict[str, Tensor]:
    """Compute the attributes of `ImageDescriptor` that follow from the masks, each with a leading batch axis.

    Args:
        images: [n, 3, h, w] crops in [0, 1].
        masks: [n, h, w] object masks in [0, 1].
        features: [n, rows, columns, d] unit vectors.
        extent: The extent of the crops.
    """
    region_grid = get_grid_shape(extent, REGION_GRID_SIDE)
    coverage = resize(masks, region_grid, "area")
    cell_coverage = resize(masks, features.shape[1:3], "area")
    return {
        "mask": (masks * 255).round().byte(),
        "features": features.half(),
        "cell_coverage": cell_coverage,
        "free_cells": ~dilate(get_largest_component(cell_coverage > MIN_OCCUPIED_COVERAGE)),
        "coverage": coverage,
        "main_object": get_largest_component(coverage > 0.5),
        "colors": (resize(images, region_grid, "area") * 255).round().byte(),
    }
