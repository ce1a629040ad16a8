"""Render the composite image that illustrates a cell swap. The card shows it, and `pixel_flip_rate` measures it.

A cell is one position in the classifier's feature grid. An edit overwrites a cell of the query with a cell of a
distractor, an image of the target class. Cells are numbered row by row, and those of all distractors consecutively.
An image index is 0 for the query, and 1 + n for distractor n.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image

from cfxlab.data.images.preprocess import Box, Preprocess
from cfxlab.regions.compositing import Overlay, composite_in_place

MIN_CROP_SIDE = 224  # in pixels, so that the model's crop is legible
FEATHER_FRACTION = 0.45  # the outer fraction of a patch's radius, over which it blends into the query


def locate_source_cell(distractor_cell: int, grid: Sequence[int]) -> tuple[int, int]:
    """Return the index of the image that contains `distractor_cell`, and the cell's index within that image."""
    distractor_index, cell = divmod(distractor_cell, grid[0] * grid[1])
    return 1 + distractor_index, cell


def get_cell_box(cell: int, grid: Sequence[int], crop_box: Box) -> Box:
    """Return the box of `cell` in an image whose `crop_box` is divided into a `grid` of (h, w) cells."""
    left, top, right, bottom = crop_box
    row, column = divmod(cell, grid[1])
    width = (right - left) / grid[1]
    height = (bottom - top) / grid[0]
    return left + column * width, top + row * height, left + (column + 1) * width, top + (row + 1) * height


def scale_image(image: Image.Image, preprocess: Preprocess) -> np.ndarray:
    """Resize `image` so that the model's crop has the input size, or at least `MIN_CROP_SIDE`. Return its pixels."""
    height, width = preprocess.size
    left, top, right, bottom = preprocess.get_crop_box(*image.size)
    zoom = max(1, MIN_CROP_SIDE / min(height, width))
    size = round(image.width * zoom * width / (right - left)), round(image.height * zoom * height / (bottom - top))
    return np.array(image.resize(size, Image.Resampling[preprocess.interpolation.upper()]))


class Compositor:
    """A renderer that pastes the pixels of swapped cells into the query.

    It works on uncropped images, scaled so that a cell has the same size in all of them. Its output can therefore go
    through the model's preprocessing like any other image.

    Args:
        load_pixels: Maps an image index to the result of `scale_image`.
        preprocess: The model's preprocessing.
        grid: The rows and columns of cells.
    """

    def __init__(self, load_pixels: Callable[[int], np.ndarray], preprocess: Preprocess, grid: Sequence[int]) -> None:
        self.load_pixels = cache(load_pixels)
        self.preprocess = preprocess
        self.grid = grid

    def get_cell_box(self, image_index: int, cell: int) -> Box:
        """Return the box of `cell` in the scaled image `image_index`."""
        height, width = self.load_pixels(image_index).shape[:2]
        return get_cell_box(cell, self.grid, self.preprocess.get_crop_box(width, height))

    def render_composite(self, edits: Sequence[Sequence[int]]) -> Image.Image:
        """Render the query with the distractor cell of each of `edits` pasted in, with a feathered border."""
        pixels = self.load_pixels(0).copy()
        for query_cell, distractor_cell in edits:
            image_index, cell = locate_source_cell(distractor_cell, self.grid)
            distractor = self.load_pixels(image_index)
            corners = np.reshape(self.get_cell_box(image_index, cell), (2, 2))
            center = corners.mean(0)
            size = corners[1] - corners[0]
            shift = np.rint(self.get_cell_box(0, query_cell)[:2] - corners[0]).astype(int)
            # The patch extends one cell from its center, and is clipped to both images.
            unclipped_start = np.floor(center - size).astype(int)
            start = np.maximum(unclipped_start, np.maximum(0, -shift))
            max_end = np.minimum(distractor.shape[1::-1], pixels.shape[1::-1] - shift)
            end = np.ceil(center + size).astype(int).clip(start, max_end)
            if (end <= start).any():  # a cell that lies in the padding of the model input
                continue
            x, y = ((np.arange(start[axis], end[axis]) + 0.5 - center[axis]) / size[axis] for axis in (0, 1))
            alpha = ((1 - np.hypot(x, y[:, None])) / FEATHER_FRACTION).clip(0, 1).astype(np.float32)
            colors = torch.from_numpy(distractor[start[1] : end[1], start[0] : end[0]]).permute(2, 0, 1)
            overlay = Overlay.from_alpha(colors[None], torch.from_numpy(alpha)[None, None])
            left, top = (start + shift).tolist()
            right, bottom = (end + shift).tolist()
            composite_in_place(torch.from_numpy(pixels), overlay, (left, top, right, bottom))
        return Image.fromarray(pixels)
